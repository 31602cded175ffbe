"""A running average of some of a module's weights."""

from typing import Any

import torch
from torch import Tensor

from lightning_reg.functional.averaging import move_towards
from lightning_reg.nn.weights import ModuleWeights, Weights


def start_of_average(value: Tensor, like: Tensor) -> Tensor:
    """Return a copy of `value` with the device and layout of `like`, in at least single precision."""
    return torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.float32)).copy_(value.detach())


class RunningAverage:
    """The averages of weights that are updated together.

    Attributes:
        optimizers: The places in the Trainer of those whose steps they follow.
        count: The steps or samples so far. It becomes a tensor on the device where steps may be skipped.
    """

    def __init__(self, live: ModuleWeights, weights: Weights, optimizers: tuple[int, ...], count: Any) -> None:
        self._live, self.weights, self.optimizers, self.count = live, weights, optimizers, count
        self._same_dtype: list[str] = []
        self._widened: list[str] = []
        for name, tensor in zip(weights, live.tensors(weights), strict=True):
            (self._same_dtype if weights[name].dtype == tensor.dtype else self._widened).append(name)
        self._averages = [weights[name] for name in self._same_dtype]

    def update(self, weight: float | Tensor) -> None:
        """Move the average towards the live weights by the share `weight`."""
        move_towards(self._averages, self._live.tensors(self._same_dtype), weight)
        for name, tensor in zip(self._widened, self._live.tensors(self._widened), strict=True):
            move_towards([self.weights[name]], [tensor.detach().to(self.weights[name].dtype)], weight)
