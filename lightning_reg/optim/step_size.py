"""How far an optimizer moves a weight for each unit of steady gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from lightning_reg.nn import sharding

KNOWN_OPTIMIZERS = (SGD, Adam)  # AdamW is an Adam


def step_size(
    optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, strength: float | Tensor
) -> float | Tensor:
    """Return `strength` times η for SGD, η/(1 − β) with momentum, and η/(√v̂ + ε) for each local weight under Adam."""
    if isinstance(optimizer, SGD):
        return strength * group["lr"] * momentum_gain(group)
    state = optimizer.state[parameter]
    second_moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    # The count is 0 when the GradScaler skipped a fused optimizer's first step.
    correction = (1 - group["betas"][1] ** state["step"].clamp(min=1)).sqrt()
    denominator = sharding.local(second_moment).sqrt().add_(group["eps"] * correction)
    return torch.div(strength * group["lr"] * correction, denominator)


def momentum_gain(group: dict[str, Any]) -> float:
    momentum = group.get("momentum", 0)
    return (1 - group.get("dampening", 0)) / (1 - momentum) if momentum else 1.0


def decay_per_step(optimizer: Optimizer) -> float:
    """Return the largest share that weight decay takes off a weight in a step; 0 if none, or not known."""
    shares = (
        float(group.get("initial_lr", group["lr"])) * group.get("weight_decay", 0) * momentum_gain(group)
        if isinstance(optimizer, SGD) or group.get("decoupled_weight_decay")
        else 0.0
        for group in optimizer.param_groups
    )
    return max(shares, default=0.0)
