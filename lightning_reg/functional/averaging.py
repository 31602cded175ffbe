"""Running averages of weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def ema_weight(step: Any, decay: float, warmup: bool, every_n_steps: int) -> Any:
    """Return the weight that the live values get after `step` optimizer steps; at step 0 it is 1.

    `step` is a number or a tensor. There is no branch on it, so that a count held on a GPU is never read.
    """
    ramp = step / (step + 9) if warmup else (step > 0) * 1.0
    decay = decay * (ramp >= decay) + ramp * (ramp < decay)
    return (1 - decay**every_n_steps) * (step % every_n_steps == 0)


@torch.no_grad()
def move_towards(averages: list[Tensor], values: Sequence[Tensor], weight: float | Tensor) -> None:
    """Set each average to `(1 − weight)·average + weight·value`, in place."""
    if not averages:
        return
    if isinstance(weight, Tensor):
        torch._foreach_lerp_(averages, list(values), [weight.to(average) for average in averages])
    else:
        torch._foreach_lerp_(averages, list(values), weight)
