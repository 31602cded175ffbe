"""The callback that runs all of a Trainer's regularisers, in one declared order."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_reg.core.formats import CHECKPOINT_KEY, FORMAT_VERSION, check_version
from lightning_reg.core.regularizer import PHASES, Applied, Hooks
from lightning_reg.core.strength import levels_of
from lightning_reg.engine import checks, internals
from lightning_reg.engine.checkpoints import ScoredSaves, save_delivered
from lightning_reg.engine.first_step import FirstStepCheck
from lightning_reg.engine.held_signals import HeldSignals
from lightning_reg.engine.owner import WeightOwner
from lightning_reg.engine.packages import Callback
from lightning_reg.engine.randomness import RankStream
from lightning_reg.engine.run_state import callbacks_of, progress, require_length
from lightning_reg.engine.step import WrappedStep
from lightning_reg.functional.schedules import share_at
from lightning_reg.nn.overrides import Overrides


class Keeper(Callback):
    """Put first in a Trainer's callbacks by the first regulariser that is set up. Users never make one.

    Being first, it shows the evaluated weights before any validation hook runs, and hides them before the next
    training hook does.
    """

    step: WrappedStep

    def __init__(self) -> None:
        self.regularizers: list[Any] = []
        self.restorer: Any = None
        self.signals = HeldSignals()
        self._owner: WeightOwner | None = None
        self._fitting = self._has_stepped = False
        self._overrides = Overrides()
        self._saves = ScoredSaves()
        self._hooks: dict[Optimizer, tuple[RemovableHandle, ...]] = {}
        self._stepped: dict[int, Applied] = {}
        self._step_depth = 0
        self._stream = RankStream()
        self._first_step: FirstStepCheck | None = None
        self._acted: dict[str, Any] | None = None  # the strengths of the epoch's last batch

    @classmethod
    def of(cls, trainer: Any) -> "Keeper | None":
        return next(iter(callbacks_of(trainer, cls)), None)

    @classmethod
    def join(cls, trainer: Any, pl_module: LightningModule, stage: str) -> "Keeper":
        keeper = cls.of(trainer)
        if keeper is None:
            keeper = cls()
            trainer.callbacks = [keeper, *trainer.callbacks]  # a new list: Lightning is walking the old one
            keeper.setup(trainer, pl_module, stage)
        return keeper

    @property
    def owner(self) -> WeightOwner:
        # Made on first use, since layers may appear as late as `configure_model`.
        if self._owner is None:
            self._owner = WeightOwner(self.trainer, self._module, self.regularizers if self._fitting else ())
        return self._owner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # all that it holds belongs to one fit in one process

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fitting = stage == "fit"
        if self._fitting or pl_module is not getattr(self, "_module", None):
            self._owner = None
        self.trainer, self._module = trainer, pl_module
        if not self._fitting:
            return
        ours: list[Any] = callbacks_of(trainer, Hooks)
        self.regularizers = sorted(ours, key=lambda r: (PHASES.index(r.phase), r.state_key))
        self.restorer = next((r for r in self.regularizers if r.restore_best), None)
        checks.check_company(trainer, self.regularizers)
        # Weights-only saves skip every callback hook, and the module's own hook has to see the same weights.
        if not isinstance(trainer.save_checkpoint, _EvaluatedSave):
            trainer.save_checkpoint = _EvaluatedSave(trainer)  # type: ignore[method-assign]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.owner.weights.scan()  # the strategy may have replaced layers, as SyncBatchNorm does
        self._has_stepped, self._acted, self._saves, self.signals = False, None, ScoredSaves(), HeldSignals()
        self._saves.attach(trainer, self._overrides)
        self.step = WrappedStep(pl_module, self.regularizers, lambda: self.owner)
        self._overrides.set(pl_module, "training_step", self.step)
        for regularizer in self.regularizers:
            self._overrides.set(levels_of(regularizer).settle(), "scheduled", 1.0)
            regularizer.attach(trainer, pl_module, self._overrides)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.hold_requeue_signal(trainer)
        for regularizer in self.regularizers:
            if regularizer.schedule != "constant":
                require_length(trainer, f"The schedule of {type(regularizer).__name__}")
            regularizer.begin(trainer, pl_module)
        checks.check_optimizers(trainer, self.regularizers)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.owner.forget_validation()
        self._saves.is_validated, self._acted = False, None
        self._hook_optimizers()
        if self._has_stepped and batch_idx:
            self.owner.follow_optimizers()
        elif self._has_stepped:
            self.owner.follow_layers()  # pruning between epochs leaves the optimizers as they were
        else:  # only now, since the module's hooks at the start may still freeze or load weights
            self.owner.follow_all()
            self._has_stepped, self._first_step = True, FirstStepCheck(pl_module)
        for regularizer in self.regularizers:
            if regularizer.schedule != "constant":
                levels_of(regularizer).scheduled = share_at(regularizer.schedule, progress(trainer))
        if trainer.world_size > 1:
            self._stream.enter(trainer.global_rank, pl_module.device)
        self.step.expect_batch()

    def _hook_optimizers(self) -> None:
        for optimizer in self.trainer.optimizers:  # a module may make new ones, to unfreeze layers
            if optimizer not in self._hooks and optimizer.param_groups:
                before = optimizer.register_step_pre_hook(self._before_step)
                self._hooks[optimizer] = before, optimizer.register_step_post_hook(self._after_step)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self.owner.follow_optimizers()  # the step may have unfrozen layers, or given lazy ones their shape

    def _before_step(self, optimizer: Optimizer, *call: Any) -> None:
        # An optimizer that calls its parent's `step` fires the hooks twice.
        self._step_depth += 1
        if self._step_depth == 1 and self._place_of(optimizer) in self._stepped:
            self._finish_update()
        if not self._module.automatic_optimization:  # a bare optimizer's step is not announced by Lightning
            self.owner.follow_optimizers()

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *call: Any) -> None:
        self._step_depth -= 1
        if self._step_depth:
            return
        found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer is called for skipped steps too
        applied = 1.0 if found_inf is None else (found_inf == 0).float().reshape(())
        self._stepped[self._place_of(optimizer)] = applied
        for regularizer in self.regularizers:
            regularizer.after_step(optimizer, applied)

    def _place_of(self, optimizer: Optimizer) -> int:
        return next((place for place, other in enumerate(self.trainer.optimizers) if other is optimizer), -1)

    def _finish_update(self) -> None:
        stepped, self._stepped = self._stepped, {}
        for regularizer in self.regularizers:
            regularizer.after_update(stepped)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._end_batch()
        if self._stepped:
            self._finish_update()
        for regularizer in self.regularizers:
            regularizer.after_batch(trainer, pl_module)
        if internals.epoch_is_complete(trainer):
            self._acted = self._strengths()
        # Only the first process may have a logger, and all of them have to take part in a figure of sharded weights.
        is_logged = (trainer.loggers or trainer.world_size > 1) and internals.is_logging_step(trainer)
        if is_logged and (strengths := self._acted or self._strengths()):
            internals.log_now(trainer, {name: float(value) for name, value in strengths.items()})
        self.signals.pass_on(trainer)

    def _end_batch(self) -> None:
        self.step.end_batch()
        self._stream.leave()
        if self._first_step:
            self._first_step.stop()
            self._first_step = None

    def _strengths(self) -> dict[str, Any]:
        return {f"reg/{name}": value for r in self.regularizers for name, value in r.logged().items()}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self._end_batch()
            self._share_buffers(trainer)
            self.owner.begin_validation()
            self._saves.is_validated = True

    def on_validation_batch_end(self, trainer: Trainer, *batch: Any, **more: Any) -> None:
        if self._fitting and trainer.world_size == 1:  # several processes may differ in their number of batches
            self.signals.pass_on(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self.owner.note_scored()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_batch()  # a module can end the epoch from `on_train_batch_start`
        self.owner.end_validation()
        for name, value in (self._acted or self._strengths()).items():
            pl_module.log(name, value, sync_dist=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share_buffers(trainer)
        self._deliver()
        if self.restorer and self.restorer.best:
            save_delivered(trainer, self.restorer.best.step, self.restorer.best_figures)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._deliver()  # a resumed run that is already complete never reaches `on_train_end`
        self._end_fit()
        self.signals.pass_on(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._fitting:
            self._release()
            self.owner.hide()
            self._end_fit()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()  # Lightning's Tuner ends a fit with neither `on_fit_end` nor `on_exception`

    def _share_buffers(self, trainer: Trainer) -> None:
        uses_weights = any(regularizer.touches_weights for regularizer in self.regularizers)
        if uses_weights and trainer.world_size > 1 and getattr(trainer.model, "broadcast_buffers", True):
            self.owner.share_buffers()

    def _deliver(self) -> None:
        self._release()
        self.owner.deliver(self.restorer)

    def _end_fit(self) -> None:
        self.owner.end()
        self._fitting = False

    def _release(self) -> None:
        if hasattr(self, "step"):
            self._end_batch()
        self._overrides.undo()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()
        self._stepped.clear()
        self._step_depth = 0

    def saving(self) -> AbstractContextManager[None]:
        """Return a context in which the module holds the weights for a checkpoint."""
        return nullcontext() if self._owner is None else self._owner.saving()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "format_version": FORMAT_VERSION,
            "live_weights": self.owner.live_for_checkpoint(),
            "changes": self.owner.changes.state_dict(),
            "strengths": {r.state_key: levels_of(r).changes() for r in self.regularizers},
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._owner = None
        if not (stored := checkpoint.get(CHECKPOINT_KEY)):
            return
        check_version(stored, "The checkpoint")
        if not self._fitting:
            return
        if stored.get("live_weights"):
            self.owner.weights.write(self.owner.weights.scatter(stored["live_weights"]))
        if "changes" in stored:
            self.owner.changes.load_state_dict(stored["changes"])
        else:  # it does not say which weights train, so all that an optimizer holds count
            self.owner.changes.waits_for_gradients = False
        for regularizer in self.regularizers:
            levels_of(regularizer).redo(stored.get("strengths", {}).get(regularizer.state_key, {}))


class _EvaluatedSave:
    """Stands in for `trainer.save_checkpoint`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        keeper = Keeper.of(self._trainer)
        with nullcontext() if keeper is None else keeper.saving():
            type(self._trainer).save_checkpoint(self._trainer, *arguments, **keywords)


@contextmanager
def averaged(pl_module: LightningModule) -> Iterator[None]:
    """Give the module its evaluated weights inside a training hook, to sample from them or to use them as a teacher.

    No gradients are taken inside. Outside a fit, and during validation, the module has those weights already.

    Example:
        >>> def on_train_epoch_end(self):
        ...     with reg.averaged(self):
        ...         pictures = self.generator(self.fixed_noise)
    """
    trainer = internals.trainer_of(pl_module)
    keeper = None if trainer is None else Keeper.of(trainer)
    with torch.no_grad():
        if keeper is None or not keeper._fitting:
            yield
            return
        with keeper.owner.lent():
            yield
