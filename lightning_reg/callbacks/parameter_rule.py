"""What penalties and constraints share: the weights that they act on."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_reg.core.errors import InputError
from lightning_reg.core.regularizer import Change
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.selection import Patterns, select_parameters


class ParameterRule(Regularizer):
    """Several of one kind may act on different weights."""

    touches_weights = True
    unique = False

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self.include, self.exclude = include, exclude
        self.reset()

    @property
    def state_key(self) -> str:
        return self._generate_state_key(include=self.include, exclude=self.exclude)

    def reset(self) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        self._names: dict[int, str] = {}

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        self._select()
        if not any(True for optimizer in trainer.optimizers for _ in self.trained_by(optimizer)):
            raise InputError(
                f"{type(self).__name__} has no trained weight to act on. Biases and normalisation parameters "
                "count only when `include` gives their exact names."
            )

    def follow(self, change: Change) -> None:
        self._select()

    def _select(self) -> None:
        weights = self.keeper.owner.weights
        weights.reshard()
        self.parameters = select_parameters(weights.module, self.include, self.exclude)
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the chosen weights that have been trained in this fit."""
        return {name: weight for name, weight in self.parameters.items() if name in self.keeper.owner.changes.trained}

    def trained_by(self, optimizer: Optimizer) -> Iterator[tuple[str, nn.Parameter, dict[str, Any]]]:
        """Yield the name, the tensor and the group of each chosen weight that this optimizer can change."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad and id(parameter) in self._names:
                    yield self._names[id(parameter)], parameter, group

    def label(self, quantity: str) -> str:
        """Return a name to log under, which tells several rules of one kind apart."""
        twins = [r for r in self.keeper.regularizers if type(r) is type(self)]
        return quantity if len(twins) == 1 else f"{quantity}_{twins.index(self) + 1}"
