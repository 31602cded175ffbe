"""BatchNorm over small groups, and fresh BatchNorm statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_reg.nn.overrides import Overrides

BatchNorm = nn.modules.batchnorm._BatchNorm


def in_ghost_batches(layer: nn.Module, forward: Callable[[Tensor], Tensor], size: int, x: Tensor) -> Tensor:
    """Apply a BatchNorm layer's `forward` to each `size` samples in turn, while it trains."""
    if not layer.training or len(x) <= size + 1:
        return forward(x)
    # A lone last sample has no variance, so it joins the group before it.
    return torch.cat([forward(chunk) for chunk in x.tensor_split(list(range(size, len(x) - 1, size)))])


def training_layers(module: nn.Module) -> list[BatchNorm]:
    """Return the BatchNorm layers whose statistics training has moved."""
    return [m for m in module.modules() if isinstance(m, BatchNorm) and m.training and m.num_batches_tracked]


@contextmanager
def fresh_statistics(layers: list[BatchNorm]) -> Iterator[None]:
    """Make the layers' statistics the plain mean of those of the batches that pass through them from now on."""
    with Overrides() as overrides:
        for layer in layers:
            layer.reset_running_stats()
            overrides.set(layer, "momentum", None)
        yield
