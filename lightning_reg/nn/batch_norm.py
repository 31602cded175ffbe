"""BatchNorm over small groups, and fresh BatchNorm statistics."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.nn.overrides import Overrides, evaluation_mode

BatchNorm = nn.modules.batchnorm._BatchNorm


def in_ghost_batches(layer: nn.Module, forward: Callable[[Tensor], Tensor], size: int, x: Tensor) -> Tensor:
    """Apply a BatchNorm layer's `forward` to each `size` samples in turn, while it trains."""
    if not layer.training or len(x) <= size + 1:
        return forward(x)
    # A lone last sample has no variance, so it joins the group before it.
    return torch.cat([forward(chunk) for chunk in x.tensor_split(list(range(size, len(x) - 1, size)))])


class _SeenEnough(BaseException):
    """Ends a step early. Not an `Exception`, so that the step's own error handling lets it pass."""


@torch.no_grad()
def recompute_statistics(module: nn.Module, batches: Iterable[Any], step: Callable[[Any], Any]) -> None:
    """Set each training BatchNorm layer's statistics to their mean over `batches`.

    `step` may be a whole training step. It is cut short when the network that it calls returns with every such
    layer run, so it never reaches its loss, its metrics or its optimizer.
    """
    layers = [m for m in module.modules() if isinstance(m, BatchNorm) and m.training and m.num_batches_tracked]
    if not layers:
        return
    waiting: set[nn.Module] = set()
    depth = 0

    def enter(layer: nn.Module, inputs: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(layer: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        waiting.discard(layer)
        if not depth and not waiting:  # never from inside a network: FSDP has to finish its pass
            raise _SeenEnough

    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluation_mode(module))  # statistics as evaluation will meet them, without dropout
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        overrides = stack.enter_context(Overrides())
        module.training = True
        for layer in _containing(module, set(layers)):
            stack.callback(layer.register_forward_pre_hook(enter).remove)
            stack.callback(layer.register_forward_hook(leave).remove)
        for layer in layers:
            layer.reset_running_stats()
            layer.training = True
            overrides.set(layer, "momentum", None)
        for batch in batches:
            waiting.update(layers)
            with contextlib.suppress(_SeenEnough):
                step(batch)


def _containing(module: nn.Module, layers: set[Any]) -> Iterator[nn.Module]:
    return (part for part in module.modules() if not layers.isdisjoint(part.modules()))
