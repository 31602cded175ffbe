"""Training and evaluation mode, also for layers that fold or cache something when theirs is set."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def _reacts_to_its_mode(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train or type(layer).eval is not nn.Module.eval


@contextmanager
def _modes_kept(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Yield the layers that react to their mode. Afterwards each layer has the mode that it had."""
    modes = {layer: layer.training for layer in module.modules()}
    reacting = list(filter(_reacts_to_its_mode, modes))
    try:
        yield reacting
    finally:
        for layer in reacting:
            if modes[layer]:
                layer.train()
            else:
                layer.eval()
        for layer, training in modes.items():
            if layer.training != training:  # setting a module's attribute is slow
                layer.training = training


@contextmanager
def unfolded(module: nn.Module) -> Iterator[None]:
    """Have layers undo what they fold or cache for evaluation, and redo it afterwards from the weights then held."""
    with _modes_kept(module) as reacting:
        for layer in reacting:
            layer.train()
        yield


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, then give each layer the mode it had."""
    with _modes_kept(module):
        module.eval()
        yield


def is_learning() -> bool:
    """Whether gradients will come from the pass under way, unlike from a teacher's under `no_grad`."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    # Reentrant activation checkpointing first runs inside an autograd function, which turns this off too.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
