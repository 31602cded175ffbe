"""What the constraints share: they project the weights after each step."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_reg.callbacks.parameter_rule import ParameterRule
from lightning_reg.core.regularizer import Applied
from lightning_reg.core.strength import Strength, Tried
from lightning_reg.functional.constraints import shrink_to_
from lightning_reg.nn import sharding


class Constraint(ParameterRule):
    phase = "projection"
    radius = Strength(off=None, tried=Tried("log", (0.1, 1.0, 10.0)))

    def _norm(self, name: str, weight: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.keeper.owner.weights.reshard()
        # An average starts from these weights, and stays within the constraint only if they do.
        if trainer.global_step == 0:
            for optimizer in trainer.optimizers:
                self.after_step(optimizer, 1.0)

    def after_step(self, optimizer: Optimizer, applied: Applied) -> None:
        for name, weight, _ in self.trained_by(optimizer):
            if not nn.parameter.is_lazy(weight):
                shrink_to_(sharding.local(weight), self._norm(name, weight), self.radius, applied)
