"""Stochastic weight averaging."""

import math
from typing import Annotated, Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_reg.callbacks.averager import Averager
from lightning_reg.core.arguments import Count, Fraction, LearningRate, PositiveCount, checked
from lightning_reg.core.errors import InputError
from lightning_reg.core.regularizer import Change
from lightning_reg.core.strength import Tried
from lightning_reg.engine.internals import epoch_is_complete, training_batches
from lightning_reg.engine.run_state import is_dev_run, require_length, warn
from lightning_reg.engine.step import Step
from lightning_reg.nn.batch_norm import fresh_statistics, training_layers
from lightning_reg.nn.selection import Patterns

_Start = Annotated[Fraction, Tried("linear", (0.25, 0.5, 0.75))]


class SWA(Averager):
    """Validates, saves and delivers the mean of the weights at the ends of the last epochs.

    Args:
        start: A share of the run (a float), or the first epoch that is averaged (an int, counted from 0).
        lr: None leaves the schedule alone. A number is a constant rate from `start` on. With a pair
            `(high, low)` the rate falls from one to the other in each epoch.
        batch_norm_batches: The most training batches used for fresh BatchNorm statistics.
        include: Glob patterns of the weights to average; by default all that train. The others are evaluated live.
        exclude: Glob patterns of weights to leave live.
    """

    entry = "swa"
    phase = "final_average"

    @checked
    def __init__(
        self,
        start: Count | _Start = 0.75,
        lr: LearningRate | tuple[LearningRate, LearningRate] | None = None,
        *,
        batch_norm_batches: PositiveCount = 100,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(include, exclude)
        self.start, self.lr, self.batch_norm_batches = start, lr, batch_norm_batches

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if math.isinf(trainer.num_training_batches) and (isinstance(self.lr, tuple) or trainer.max_steps > 0):
            raise InputError(
                "SWA averages the ends of epochs, and this loader has no length. Set the Trainer's "
                "limit_train_batches to the number of batches that should count as an epoch."
            )
        epochs = _epochs(trainer)
        if isinstance(self.start, float) and math.isinf(epochs):
            require_length(trainer, "SWA with `start` as a share of the run")
        self._first_epoch = int(self.start * epochs) if isinstance(self.start, float) else self.start
        if is_dev_run(trainer):
            return
        if self._first_epoch >= epochs:
            raise InputError(f"SWA would start at epoch {self.start}, but the last epoch is {math.ceil(epochs) - 1}.")
        every = trainer.check_val_every_n_epoch
        if self.keeper.restorer and every and math.isfinite(epochs) and epochs // every * every <= self._first_epoch:
            raise InputError(
                f"No validation follows SWA's start at epoch {self._first_epoch}, so EarlyStopping would throw the "
                "average away. Lower `start` or check_val_every_n_epoch."
            )
        if self._first_epoch + 1 >= epochs:
            warn(trainer, "SWA will average only the last epoch with itself. Lower `start`, or train longer.")

    def follow(self, change: Change) -> None:
        wanted = self.wanted()
        if self.has_started():  # until then it needs no memory
            self.regroup(wanted, change.fresh)

    def before_batch(self, step: Step) -> None:
        trainer = step.trainer
        if self.lr is None or trainer.current_epoch < self._first_epoch:
            return
        high, low = self.lr if isinstance(self.lr, tuple) else (self.lr, self.lr)
        rate = high + (low - high) * (trainer.fit_loop.batch_idx + 1) / trainer.num_training_batches
        for optimizer in trainer.optimizers:
            peaks = [float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups]
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = rate * peak / max(peaks)  # groups keep their proportions

    def after_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        last_step = 0 < trainer.max_steps <= trainer.global_step
        if trainer.current_epoch >= self._first_epoch and (last_step or epoch_is_complete(trainer)):
            self.keeper.owner.follow_all()
            if not self.has_started():
                self.regroup(self.wanted(), set())
            self.count += 1
            for part in self.parts:
                part.count += 1
                part.update(1 / part.count)
            self._refresh_batch_norm(trainer, pl_module)

    def _refresh_batch_norm(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owner, average = self.keeper.owner, self.average() or {}
        statistics = {name: owner.weights.layers[name] for name in average if name in owner.changes.statistics}
        if not (layers := [layer for layer in training_layers(pl_module) if layer in statistics.values()]):
            return
        batches = training_batches(trainer, int(min(self.batch_norm_batches, trainer.num_training_batches)))
        with (
            owner.shown(),
            owner.rehearsal("train"),
            fresh_statistics(layers),
            torch.compiler.set_stance("force_eager"),
        ):
            for batch_idx, batch in enumerate(batches):
                pl_module.on_train_batch_start(batch, batch_idx)
                with trainer.precision_plugin.train_step_context():
                    self.keeper.step.run_clean(batch, batch_idx)
            for name, layer in statistics.items():
                if layer in layers:
                    average[name].copy_(layer.get_buffer(name.rpartition(".")[2]))

    def delays_stopping(self) -> str | None:
        return None if self.has_started() else "SWA has started"

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if not self.has_started() and not is_dev_run(trainer):
            warn(trainer, f"The run ended before epoch {self._first_epoch} did, so SWA averaged nothing.")

    def logged(self) -> dict[str, Any]:
        return {"swa_samples": float(self.count)}


def _epochs(trainer: Trainer) -> float:
    epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
    if trainer.max_steps <= 0:
        return epochs
    # Lightning counts a step for each optimizer.
    steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches) * len(trainer.optimizers)
    return min(epochs, trainer.max_steps / steps)
