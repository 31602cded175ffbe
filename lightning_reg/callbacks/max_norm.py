"""A bound on the norm of the weights."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_reg.callbacks.constraint import Constraint
from lightning_reg.core.arguments import Positive, checked
from lightning_reg.nn import sharding
from lightning_reg.nn.selection import Patterns


class MaxNorm(Constraint):
    """Keeps the L2 norm of each unit's incoming weights, or of each whole tensor, at most `radius`.

    Args:
        radius: The largest norm.
        per: "unit" is each slice along the first dimension: a row of a linear layer, a filter of a convolution.
        include: Glob patterns of the weights to constrain; by default all but biases and normalisation.
        exclude: Glob patterns of weights to leave alone.
    """

    entry = "max_norm"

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

    def logged(self) -> dict[str, Any]:
        return {self.label("max_norm"): self.radius}
