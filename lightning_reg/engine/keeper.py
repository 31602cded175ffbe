"""The callback that runs all of a Trainer's regularisers, in one declared order."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_reg.callbacks.base import Applied, Regularizer, callbacks_of
from lightning_reg.callbacks.early_stopping import EarlyStopping
from lightning_reg.core.errors import InputError
from lightning_reg.core.formats import CHECKPOINT_KEY, FORMAT_VERSION, check_version
from lightning_reg.engine import checks
from lightning_reg.engine.first_step import FirstStepCheck
from lightning_reg.engine.owner import WeightOwner
from lightning_reg.engine.randomness import RankStream
from lightning_reg.nn.overrides import Overrides


class Keeper(Callback):
    """Put first in a Trainer's callbacks by the first regulariser that is set up. Users never make one.

    Being first, it shows the evaluated weights before any validation hook runs, and hides them before the next
    training hook does.
    """

    def __init__(self) -> None:
        self.regularizers: list[Regularizer] = []
        self.restorer: EarlyStopping | None = None
        self._owner: WeightOwner | None = None
        self._fitting = False
        self._overrides = Overrides()
        self._hooks: dict[Optimizer, tuple[RemovableHandle, ...]] = {}
        self._stepped: dict[Optimizer, Applied] = {}
        self._step_depth = 0
        self._stream = RankStream()
        self._first_step: FirstStepCheck | None = None

    @classmethod
    def of(cls, trainer: Trainer, pl_module: LightningModule, stage: str) -> "Keeper":
        keeper = next(iter(callbacks_of(trainer, cls)), None)
        if keeper is None:
            keeper = cls()
            # A new list: Lightning is walking the old one.
            trainer.callbacks = [keeper, *callbacks_of(trainer, Callback)]  # type: ignore[attr-defined]
            keeper.setup(trainer, pl_module, stage)
        return keeper

    @property
    def owner(self) -> WeightOwner:
        # Made on first use, since layers may appear as late as `configure_model`.
        if self._owner is None:
            self._owner = WeightOwner(self._module, self.regularizers if self._fitting else ())
        return self._owner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # all that it holds belongs to one fit in one process

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fitting = stage == TrainerFn.FITTING
        if self._fitting or pl_module is not getattr(self, "_module", None):
            self._owner = None
        self._module = pl_module
        if not self._fitting:
            return
        ours = callbacks_of(trainer, Regularizer)
        self.regularizers = sorted(ours, key=lambda regularizer: (regularizer.order, regularizer.state_key))
        restorers = [r for r in self.regularizers if isinstance(r, EarlyStopping) and r.restore_best]
        if len(restorers) > 1:
            raise InputError("Two EarlyStopping callbacks restore weights. Give one of them restore_best=False.")
        self.restorer = restorers[0] if restorers else None
        checks.check_company(trainer, self.regularizers)
        # Weights-only saves skip every callback hook.
        if not isinstance(trainer.strategy.lightning_module_state_dict, _EvaluatedStateDict):
            trainer.strategy.lightning_module_state_dict = _EvaluatedStateDict(trainer)  # type: ignore[method-assign]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owner = None  # the strategy may have replaced layers, as SyncBatchNorm does
        for regularizer in self.regularizers:
            regularizer.attach(trainer, pl_module, self._overrides)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for regularizer in self.regularizers:
            regularizer.begin(trainer, pl_module)
        checks.check_optimizers(trainer, self.regularizers)
        self._first_step = FirstStepCheck(pl_module, checks.smooths_targets(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.owner.end_validation()
        for optimizer in trainer.optimizers:  # a module may make new ones, to unfreeze layers
            if optimizer not in self._hooks:
                before = optimizer.register_step_pre_hook(self._before_step)
                self._hooks[optimizer] = before, optimizer.register_step_post_hook(self._after_step)
        if trainer.world_size > 1:
            self._stream.enter(trainer.global_rank, pl_module.device)
        for regularizer in self.regularizers:
            regularizer.before_batch(trainer, pl_module, batch)
        if self._first_step:
            self._first_step.start()

    def _before_step(self, optimizer: Optimizer, *call: Any) -> None:
        # An optimizer that calls its parent's `step` fires the hooks twice.
        self._step_depth += 1
        if self._step_depth == 1 and optimizer in self._stepped:
            self._finish_update()

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *call: Any) -> None:
        self._step_depth -= 1
        if self._step_depth:
            return
        found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer is called for skipped steps too
        self._stepped[optimizer] = applied = 1.0 if found_inf is None else (found_inf == 0).float().reshape(())
        for regularizer in self.regularizers:
            regularizer.after_step(optimizer, applied)

    def _finish_update(self) -> None:
        applied, *others = self._stepped.values()
        for other in others:
            applied = applied + other - applied * other  # either
        self._stepped.clear()
        for regularizer in self.regularizers:
            regularizer.after_update(applied)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._end_batch()
        if self._stepped:
            self._finish_update()
        for regularizer in self.regularizers:
            regularizer.after_batch(trainer, pl_module)
        if trainer.loggers and trainer._logger_connector.should_update_logs:
            strengths = {name: float(value) for name, value in self._strengths().items()}
            for logger in trainer.loggers if strengths else ():
                logger.log_metrics(strengths, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _end_batch(self) -> None:
        self._stream.leave()
        if self._first_step:
            self._first_step.stop()
            self._first_step = None

    def _strengths(self) -> dict[str, Any]:
        return {f"reg/{name}": value for r in self.regularizers for name, value in r.strength().items()}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self._end_batch()
            self._share_buffers(trainer)
            self.owner.begin_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_batch()  # a module can end the epoch from `on_train_batch_start`
        self.owner.end_validation()
        for name, value in self._strengths().items():
            pl_module.log(name, value, sync_dist=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share_buffers(trainer)
        self._deliver()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._deliver()  # a resumed run that is already complete never reaches `on_train_end`
        self._end_fit()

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
        self.owner.deliver(self.restorer.best_weights() if self.restorer else None)

    def _end_fit(self) -> None:
        self.owner.end()
        self._fitting = False

    def _release(self) -> None:
        self._end_batch()
        self._overrides.undo()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()
        self._stepped.clear()
        self._step_depth = 0

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "format_version": FORMAT_VERSION,
            "live_weights": self.owner.live_for_checkpoint(),
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._owner = None
        if stored := checkpoint.get(CHECKPOINT_KEY):
            check_version(stored, "The checkpoint")
            if self._fitting and stored.get("live_weights"):
                self.owner.weights.write(self.owner.weights.scatter(stored["live_weights"]))


class _EvaluatedStateDict:
    """Stands in for `strategy.lightning_module_state_dict`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __call__(self) -> dict[str, Any]:
        strategy = self._trainer.strategy

        def state_dict() -> dict[str, Any]:
            return type(strategy).lightning_module_state_dict(strategy)

        keeper = next(iter(callbacks_of(self._trainer, Keeper)), None)
        if keeper is None or keeper._owner is None:
            return state_dict()
        return keeper.owner.evaluated_state_dict(state_dict)
