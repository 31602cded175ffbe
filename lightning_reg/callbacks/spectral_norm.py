"""A bound on how far a layer can stretch its input."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_reg.callbacks.constraint import Constraint
from lightning_reg.core.arguments import Positive, PositiveCount, checked
from lightning_reg.core.regularizer import Change
from lightning_reg.functional.constraints import power_iteration_, shrink_to_, top_singular
from lightning_reg.nn import sharding
from lightning_reg.nn.selection import Patterns
from lightning_reg.nn.weights import Weights


class SpectralNorm(Constraint):
    """Keeps the largest singular value of each weight matrix at most `radius`.

    Steps use power iteration. The weights that are scored, saved and delivered get the exact value.

    Args:
        radius: The largest singular value. A convolution counts as a matrix with one row for each filter.
        iterations: Power iterations in each step.
        include: Glob patterns of the weights to constrain; by default all but biases and normalisation.
        exclude: Glob patterns of weights to leave alone.
    """

    entry = "spectral_norm"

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

    def follow(self, change: Change) -> None:
        super().follow(change)
        for name in change.fresh:
            self._left_vectors.pop(name, None)

    def _norm(self, name: str, weight: Tensor) -> Tensor:
        matrix = _as_matrix(weight)
        if name not in self._left_vectors:
            value, self._left_vectors[name] = top_singular(matrix)
            return value
        left = self._left_vectors[name] = self._left_vectors[name].to(matrix)
        return power_iteration_(matrix, left, self.iterations)

    def refines(self) -> bool:
        return bool(self._left_vectors)

    def refine(self, live: Mapping[str, Tensor]) -> None:
        names = sorted(self._left_vectors.keys() & self.trained().keys())
        for weight in map(self.parameters.__getitem__, names):
            shrink_to_(sharding.local(weight), top_singular(_as_matrix(weight))[0], self.radius)

    def logged(self) -> dict[str, Any]:
        return {self.label("spectral_norm"): self.radius}

    def state_dict(self) -> dict[str, Any]:
        return {"left_vectors": {name: vector.cpu() for name, vector in self._left_vectors.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._left_vectors = state_dict["left_vectors"]


def _as_matrix(weight: Tensor) -> Tensor:
    return sharding.whole(weight).detach().reshape(len(weight), -1).float()
