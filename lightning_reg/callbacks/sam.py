"""Sharpness-aware minimisation (Foret et al., 2021)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_reg.core.arguments import Positive, checked
from lightning_reg.core.errors import InputError
from lightning_reg.core.strength import Strength
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.functional.schedules import Schedule
from lightning_reg.nn import sharding
from lightning_reg.nn.overrides import Overrides


class SAM(Regularizer):
    """Gives any optimizer the gradient from `rho` uphill of the weights. Each batch takes two passes.

    Under gradient accumulation each batch finds its own uphill direction.
    """

    entry = "sam"
    touches_weights = repeats_step = True
    rho = Strength()

    @checked
    def __init__(self, rho: Positive = 0.05, *, schedule: Schedule = "constant") -> None:
        self.rho, self.schedule = rho, schedule

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        if not pl_module.automatic_optimization:
            raise InputError("SAM runs `training_step` a second time, so it needs automatic optimisation.")
        # Around the whole backward pass, so that what other callbacks add to it counts in both.
        overrides.set(trainer.strategy, "backward", partial(self._backward_twice, trainer, trainer.strategy.backward))

    def _backward_twice(
        self, trainer: Trainer, backward: Callable[..., Any], loss: Tensor, optimizer: Optimizer, *more: Any
    ) -> Any:
        if not self.rho or not self.keeper.step.is_under_way:  # Lightning's Tuner trains without callbacks
            return backward(loss, optimizer, *more)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        # Copies, because under DDP a gradient can be a view of a bucket that the next pass overwrites.
        accumulated = [None if weight.grad is None else weight.grad.clone() for weight in weights]
        optimizer.zero_grad()
        result = backward(loss, optimizer, *more)
        gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
        moved = [sharding.local(weight).detach() for weight in gradients]
        before = [weight.clone() for weight in moved]
        try:
            self._climb(moved, list(gradients.values()))
            for weight, gradient in zip(weights, accumulated, strict=True):
                weight.grad = gradient
            with self.keeper.owner.untraced():
                backward(self.keeper.step.repeat() / trainer.accumulate_grad_batches, optimizer, *more)
        finally:
            torch._foreach_copy_(moved, before)
        return result

    @torch.no_grad()
    def _climb(self, weights: list[Tensor], gradients: list[Tensor]) -> None:
        norm = sharding.whole(torch.nn.utils.get_total_norm(gradients))
        steps = torch._foreach_mul(list(map(sharding.local, gradients)), self.rho / (norm + 1e-12))
        torch._foreach_add_(weights, steps)
