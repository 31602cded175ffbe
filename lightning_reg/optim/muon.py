"""Muon (Jordan et al., 2024), scaled to share AdamW's rate and decay (Liu et al., 2025).

torch's and timm's always iterate in bfloat16, which takes over ten times as long on a CPU that emulates it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from lightning_reg.nn import sharding
from lightning_reg.optim import hardware

# The published quintic, which lifts small singular values quickly and leaves all of them near 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAMW_STEP_SIZE = 0.2  # the usual root mean square of AdamW's update


def orthogonalized(matrix: Tensor) -> Tensor:
    """Return the matrix with all its singular values near 1, by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    x = x.to(torch.bfloat16 if hardware.has_native_bf16(x.device) else torch.float32)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class Muon(Optimizer):
    """Steps along the orthogonalised Nesterov momentum in groups marked `orthogonal`, and as AdamW in the others."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, fused: bool | None = None) -> None:
        defaults = {"lr": lr, "betas": (0.9, 0.999), "weight_decay": 0.0, "decoupled_weight_decay": True}
        super().__init__(groups, defaults | {"orthogonal": False, "fused": fused})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            with torch.no_grad():
                (self._step_orthogonally if group["orthogonal"] else self._step_as_adamw)(weights, group)
        return loss

    def _step_orthogonally(self, weights: list[Any], group: dict[str, Any]) -> None:
        momentum, rate = group["betas"][0], group["lr"]
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            direction = weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum)
            # The order of the columns does not matter, and this one spares a copy of channels-last weights.
            filters = sharding.whole(direction).movedim(1, -1)
            matrix = orthogonalized(filters.flatten(1))
            update = sharding.scatter(matrix.reshape(filters.shape).movedim(-1, 1).to(weight.dtype), weight)
            own = sharding.local(weight).mul_(1 - rate * group["weight_decay"])
            own.add_(update, alpha=-rate * _ADAMW_STEP_SIZE * math.sqrt(max(matrix.shape)))

    def _step_as_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        means, squares, steps = ([self.state[w][key] for w in weights] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            weights, [weight.grad for weight in weights], means, squares, [], steps,
            fused=group["fused"], lr=group["lr"], weight_decay=group["weight_decay"],
            beta1=group["betas"][0], beta2=group["betas"][1], eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip
