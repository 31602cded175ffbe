"""Constraints, enforced by projecting the weights after each step."""

from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_reg.callbacks.base import Applied
from lightning_reg.callbacks.parameter_rule import ParameterRule
from lightning_reg.core.arguments import Positive, PositiveCount, checked
from lightning_reg.functional.constraints import power_iteration_, shrink_to_, top_singular
from lightning_reg.nn import sharding
from lightning_reg.nn.selection import Patterns
from lightning_reg.nn.weights import Weights


class _Constraint(ParameterRule):
    radius: float

    def _norm(self, name: str, weight: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.keeper.owner.weights.reshard()
        # An average starts from these weights, and stays within the constraint only if they do.
        for optimizer in trainer.optimizers if trainer.global_step == 0 else ():
            self.after_step(optimizer, 1.0)

    def after_step(self, optimizer: Optimizer, applied: Applied) -> None:
        for name, weight, _ in self.trained_by(optimizer):
            if not nn.parameter.is_lazy(weight):
                shrink_to_(sharding.local(weight), self._norm(name, weight), self.radius, applied)


class MaxNorm(_Constraint):
    """Keeps the L2 norm of each unit's incoming weights, or of each whole tensor, at most `radius`.

    Args:
        radius: The largest norm.
        per: "unit" is each slice along the first dimension: a row of a linear layer, a filter of a convolution.
        include: Glob patterns of the weights to constrain; by default all but biases and normalisation.
        exclude: Glob patterns of weights to leave alone.
    """

    order = 40

    @checked
    def __init__(
        self,
        radius: Positive,
        *,
        per: Literal["unit", "tensor"] = "unit",
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(include, exclude)
        self.radius, self.per = radius, per

    def _norm(self, name: str, weight: Tensor) -> Tensor:
        if self.per == "tensor" or weight.ndim == 1:
            return sharding.whole(torch.linalg.vector_norm(weight))
        # FSDP2 shards along the first dimension, so each unit lies in one process.
        return torch.linalg.vector_norm(sharding.local(weight), dim=tuple(range(1, weight.ndim)), keepdim=True)

    def strength(self) -> dict[str, float | Tensor]:
        return {self.label("max_norm"): self.radius}


class SpectralNorm(_Constraint):
    """Keeps the largest singular value of each weight matrix at most `radius`.

    Steps use power iteration. The weights that are scored, saved and delivered get the exact value.

    Args:
        radius: The largest singular value. A convolution counts as a matrix with one row for each filter.
        iterations: Power iterations in each step.
        include: Glob patterns of the weights to constrain; by default all but biases and normalisation.
        exclude: Glob patterns of weights to leave alone.
    """

    order = 41

    @checked
    def __init__(
        self,
        radius: Positive = 1.0,
        *,
        iterations: PositiveCount = 2,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(include, exclude)
        self.radius, self.iterations = radius, iterations

    def reset(self) -> None:
        super().reset()
        self._left_vectors: Weights = {}

    def _norm(self, name: str, weight: Tensor) -> Tensor:
        matrix = _as_matrix(weight)
        if name not in self._left_vectors:
            value, self._left_vectors[name] = top_singular(matrix)
            return value
        left = self._left_vectors[name] = self._left_vectors[name].to(matrix)
        return power_iteration_(matrix, left, self.iterations)

    def refines(self) -> bool:
        return bool(self._left_vectors)

    def refine(self, live: Weights) -> None:
        names = sorted(self._left_vectors.keys() & self.parameters.keys())
        for weight in map(self.parameters.__getitem__, names):
            shrink_to_(sharding.local(weight), top_singular(_as_matrix(weight))[0], self.radius)

    def strength(self) -> dict[str, float | Tensor]:
        return {self.label("spectral_norm"): self.radius}

    def state_dict(self) -> dict[str, Any]:
        return {"left_vectors": {name: vector.cpu() for name, vector in self._left_vectors.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._left_vectors = state_dict["left_vectors"]


def _as_matrix(weight: Tensor) -> Tensor:
    return sharding.whole(weight).detach().reshape(len(weight), -1).float()
