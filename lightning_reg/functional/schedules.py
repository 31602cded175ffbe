"""How a strength or a learning rate changes over a run."""

import math
from collections.abc import Callable
from typing import Literal

from lightning_reg.core.errors import InputError

Schedule = Literal["constant", "ramp_up", "ramp_down"] | Callable[[float], float]


def share_at(schedule: Schedule, progress: float) -> float:
    """Return the share of the full strength that applies at `progress`, which runs from 0 to 1."""
    if not callable(schedule):
        return {"constant": 1.0, "ramp_up": progress, "ramp_down": 1 - progress}[schedule]
    share = float(schedule(progress))
    if not 0 <= share <= 1:
        raise InputError(f"A schedule returns a share of the rate from 0 to 1; got {share} at {progress:.3f}.")
    return share


def warmup_cosine(step: int, total_steps: float, warmup: float) -> float:
    """Return the share of the peak rate: a linear rise over `warmup` of the run, then half a cosine."""
    warmup_steps = math.ceil(warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return (1 + math.cos(math.pi * progress)) / 2
