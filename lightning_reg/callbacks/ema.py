"""An exponential moving average of the weights."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_reg.callbacks.averager import Averager
from lightning_reg.callbacks.base import Applied, is_dev_run, total_steps
from lightning_reg.core.arguments import Count, Fraction, PositiveCount, checked
from lightning_reg.core.errors import InputError
from lightning_reg.functional.averaging import ema_weight


class EMA(Averager):
    """Validates, saves and delivers a moving average of the weights.

    Args:
        decay: The share of the average that each optimizer step keeps. The window is `1 / (1 − decay)` steps.
        warmup: Let the window grow with the run, to about its last tenth, so that short runs are safe.
        every_n_steps: Update this rarely, over the same window.
        start_step: Optimizer steps to wait for. Until the first update the live weights are evaluated.
    """

    order = 50

    @checked
    def __init__(
        self, decay: Fraction = 0.999, warmup: bool = True, every_n_steps: PositiveCount = 1, *, start_step: Count = 0
    ) -> None:
        self.decay, self.warmup, self.every_n_steps, self.start_step = decay, warmup, every_n_steps, start_step
        self.reset()

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        first_update = self.start_step + self.every_n_steps
        if first_update > total_steps(trainer) and not is_dev_run(trainer):
            raise InputError(
                f"EMA would first update at step {first_update}, but the run has {total_steps(trainer)} steps. "
                "Lower every_n_steps or start_step."
            )
        if not self.keeper.owner.weights.is_lazy:
            self.running()

    def on_before_optimizer_step(self, *args: Any) -> None:
        self.running()  # lazy layers have their shapes by now

    def after_update(self, applied: Applied) -> None:
        self.count = self.count + (applied.long() if isinstance(applied, Tensor) else 1)
        weight = ema_weight(self._steps_since_start(), self.decay, self.warmup, self.every_n_steps) * applied
        if isinstance(weight, Tensor) or weight:
            self.running().update(weight)

    def has_started(self) -> bool:
        return self._steps_since_start() >= self.every_n_steps

    def strength(self) -> dict[str, float | Tensor]:
        return {"ema_decay": 1 - ema_weight(self._steps_since_start(), self.decay, self.warmup, 1)}

    def _steps_since_start(self) -> Any:
        return (self.count - self.start_step) * (self.count > self.start_step)
