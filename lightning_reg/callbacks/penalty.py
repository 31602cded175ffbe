"""L1, L2 and elastic-net penalties."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_reg.callbacks.parameter_rule import ParameterRule
from lightning_reg.core.arguments import NonNegative, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.regularizer import Applied
from lightning_reg.core.strength import Strength, levels_of
from lightning_reg.engine.run_state import loss_scale
from lightning_reg.functional.constraints import soft_threshold_
from lightning_reg.functional.schedules import Schedule
from lightning_reg.nn import sharding
from lightning_reg.nn.selection import Patterns
from lightning_reg.optim.step_size import KNOWN_OPTIMIZERS, step_size


class WeightPenalty(ParameterRule):
    """Minimises the loss plus `l1·‖w‖₁ + (l2/2)·‖w‖₂²`. L1 gives exact zeros, and they survive averaging.

    Args:
        l1: The strength of the L1 term, which needs SGD, Adam or AdamW.
        l2: The strength of the L2 term.
        schedule: As for `Regularizer`.
        include: Glob patterns of the weights to penalise; by default all but biases and normalisation.
        exclude: Glob patterns of weights to leave alone.
    """

    entry = "penalty"
    phase = "penalty"
    l1 = Strength()
    l2 = Strength()

    @checked
    def __init__(
        self,
        l1: NonNegative = 0.0,
        l2: NonNegative = 0.0,
        *,
        schedule: Schedule = "constant",
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        if not l1 and not l2:
            raise ArgumentError("l1", "is 0 and so is l2, so the penalty would do nothing. Leave it out instead.")
        super().__init__(include, exclude)
        self.l1, self.l2, self.schedule = l1, l2, schedule

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            if self.l2 and optimizer.defaults.get("line_search_fn"):
                raise InputError(
                    "A line search would not see the L2 penalty, which is added to the gradient. Add it to the loss."
                )
            if self.l1 and not isinstance(optimizer, KNOWN_OPTIMIZERS) and list(self.trained_by(optimizer)):
                raise InputError(
                    f"An L1 penalty follows the size of the optimizer's step, which is not known for "
                    f"{type(optimizer).__name__}. Use SGD, Adam or AdamW, or leave the penalty out, which in a "
                    "recipe is regularize.penalty=null."
                )

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # Here the gradient is accumulated and reduced, so the penalty is added exactly once.
        weights = [weight for _, weight, _ in self.trained_by(optimizer) if weight.grad is not None]
        if not self.l2 or not weights:
            return
        if any(weight.grad is not None and weight.grad.is_sparse for weight in weights):
            raise InputError("An L2 penalty needs dense gradients. `exclude` the layers that have sparse=True.")
        gradients = [sharding.local(weight.grad) for weight in weights]
        values = list(map(sharding.local, weights))
        if isinstance(scale := loss_scale(trainer, optimizer), Tensor):
            values = list(torch._foreach_mul(values, scale))
        torch._foreach_add_(gradients, values, alpha=self.l2)

    def after_step(self, optimizer: Optimizer, applied: Applied) -> None:
        if not (l1 := self.l1):
            return
        for _, weight, group in self.trained_by(optimizer):
            if weight.grad is not None:
                soft_threshold_(sharding.local(weight), step_size(optimizer, group, weight, l1 * applied))

    def refine(self, live: Mapping[str, Tensor]) -> None:
        if levels_of(self).full["l1"]:
            for name, weight in self.trained().items():
                sharding.local(weight).masked_fill_(live[name] == 0, 0)

    def sparsity(self) -> Tensor:
        """Return the share of the penalised weights that are exactly zero in the module as it is now."""
        weights = self.trained().values()
        zeros = sum(sharding.whole((weight == 0).sum()) for weight in weights)
        return torch.as_tensor(zeros) / max(1, sum(weight.numel() for weight in weights))

    def logged(self) -> dict[str, Any]:
        full = levels_of(self).full
        values: dict[str, Any] = {self.label("l2"): self.l2} if full["l2"] else {}
        if full["l1"]:
            values |= {self.label("l1"): self.l1, self.label("sparsity"): self.sparsity()}
        return values
