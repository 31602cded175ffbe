"""A running average of a module's weights."""

import torch
from torch import Tensor

from lightning_reg.functional.averaging import move_towards
from lightning_reg.nn.weights import ModuleWeights, Weights


class RunningAverage:
    """Holds one copy of the weights that can be averaged, in at least single precision.

    Counters and masks are left out: evaluation takes those from the live weights.
    """

    def __init__(self, live: ModuleWeights, stored: Weights | None = None) -> None:
        self._live = live
        stored = stored and live.scatter(stored)
        self.weights: Weights = {}
        self._same_dtype: list[str] = []
        self._widened: list[str] = []
        buffers = set(live.buffer_names)
        for name, tensor in zip(live.names, live.tensors(live.names), strict=True):
            if not stored:
                continuous = tensor.is_floating_point() or tensor.is_complex()
                # Between two infinities, as in an attention mask, lies NaN.
                if not continuous or (name in buffers and not tensor.isfinite().all()):
                    continue
            elif name not in stored:
                continue
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            start = tensor.detach() if not stored else stored[name]
            self.weights[name] = torch.empty_like(tensor, dtype=dtype).copy_(start)
            (self._same_dtype if dtype == tensor.dtype else self._widened).append(name)
        self._averages = [self.weights[name] for name in self._same_dtype]

    def gather(self) -> Weights:
        return self._live.gather(self.weights)

    def update(self, weight: float | Tensor) -> None:
        """Move the average towards the live weights by the share `weight`."""
        move_towards(self._averages, self._live.tensors(self._same_dtype), weight)
        for name, tensor in zip(self._widened, self._live.tensors(self._widened), strict=True):
            move_towards([self.weights[name]], [tensor.detach().float()], weight)
