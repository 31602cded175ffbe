"""An exponential moving average of the weights."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_reg.callbacks.averager import Averager
from lightning_reg.core.arguments import Count, Fraction, PositiveCount, checked
from lightning_reg.core.errors import InputError
from lightning_reg.core.regularizer import Applied
from lightning_reg.core.strength import Strength, Tried
from lightning_reg.engine.run_state import is_dev_run, total_steps
from lightning_reg.functional.averaging import ema_weight
from lightning_reg.nn.selection import Patterns


class EMA(Averager):
    """Validates, saves and delivers a moving average of the weights.

    Args:
        decay: The share of the average that each optimizer step keeps. The window is `1 / (1 − decay)` steps.
        warmup: Let the window grow with the run, to about its last tenth, so that short runs are safe.
        every_n_steps: Update this rarely, over the same window.
        start_step: Optimizer steps to wait for. Until the first update the live weights are evaluated.
        include: Glob patterns of the weights to average; by default all that train. The others are evaluated live.
        exclude: Glob patterns of weights to leave live.
    """

    entry = "ema"
    phase = "moving_average"
    decay = Strength(off=None, below=1, tried=Tried("window", (0.9, 0.99, 0.999, 0.9999)))

    @checked
    def __init__(
        self,
        decay: Fraction = 0.999,
        warmup: bool = True,
        every_n_steps: PositiveCount = 1,
        *,
        start_step: Count = 0,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(include, exclude)
        self.decay, self.warmup, self.every_n_steps, self.start_step = decay, warmup, every_n_steps, start_step

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        first_update = self.start_step + self.every_n_steps
        if first_update > total_steps(trainer) and not is_dev_run(trainer):
            raise InputError(
                f"EMA would first update at step {first_update}, but the run has {total_steps(trainer)} steps. "
                "Lower every_n_steps or start_step."
            )

    def after_update(self, stepped: Mapping[int, Applied]) -> None:
        self.count = self.count + _as_count(_either(list(stepped.values())))
        for part in self.parts:
            if own := [stepped[place] for place in part.optimizers if place in stepped]:
                applied = _either(own)
                part.count = part.count + _as_count(applied)
                steps = self._since_start(part.count)
                weight = ema_weight(steps, self.decay, self.warmup, self.every_n_steps) * applied
                if isinstance(weight, Tensor) or weight:
                    part.update(weight)

    def has_started(self) -> bool:
        return self._since_start(self.count) >= self.every_n_steps

    def logged(self) -> dict[str, Any]:
        return {"ema_decay": 1 - ema_weight(self._since_start(self.count), self.decay, self.warmup, 1)}

    def _since_start(self, count: Any) -> Any:
        return (count - self.start_step) * (count > self.start_step)


def _either(steps: list[Applied]) -> Applied:
    applied = steps[0]
    for other in steps[1:]:
        applied = applied + other - applied * other
    return applied


def _as_count(applied: Applied) -> Tensor | int:
    return applied.long() if isinstance(applied, Tensor) else 1
