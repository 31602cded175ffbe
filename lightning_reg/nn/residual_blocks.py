"""Finding a net's residual blocks, and what each does when its branches are dropped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.nn import sharding
from lightning_reg.nn.overrides import Overrides


def slots_of(block: nn.Module) -> list[str]:
    """Return where a block passes a branch just before adding it, whatever rate it was built with."""
    members = {name: value for name, value in vars(block).items() if value is None} | dict(block._modules)
    return [
        name
        for name, layer in members.items()
        if ("drop_path" in name or name == "stochastic_depth" or type(layer).__name__.endswith("DropPath"))
        and (layer is None or next(layer.children(), None) is None)
        and (layer is not None or name == "drop_path")  # a numbered one that is None has no branch
    ]


def last_norm(block: nn.Module) -> nn.Module | None:
    """Return where the branch of one of torchvision's ResNet blocks ends. They have no slot."""
    is_theirs = any(kind.__module__ == "torchvision.models.resnet" for kind in type(block).__mro__)
    return getattr(block, "bn3", getattr(block, "bn2", None)) if is_theirs else None


def has_shortcut(block: nn.Module) -> bool:
    """timm gives blocks without a shortcut a slot too, and leaves it empty at any rate."""
    return bool(getattr(block, "has_skip", True)) and getattr(block, "identity", True) is not None


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the blocks with a place for dropping a branch, or else Hugging Face's layers, in order."""
    blocks = [layer for layer in module.modules() if has_shortcut(layer) and (slots_of(layer) or last_norm(layer))]
    if blocks:
        # timm drops in some blocks that replace their input, but never in the first.
        replaces_its_input = (
            getattr(blocks[0], "shortcut", True) is None or getattr(blocks[0], "residual", True) is False
        )
        return blocks[1:] if replaces_its_input and slots_of(blocks[0]) else blocks
    layers = [layer for layer in module.modules() if _is_hugging_face_layer(layer)]
    return [layer for layer in layers if sum(map(_is_hugging_face_layer, layer.modules())) == 1]


def _is_hugging_face_layer(layer: nn.Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(layer).__mro__)


@dataclass
class Trial:
    """What a block gave for a few samples."""

    keeps_shape: bool = False
    returns_its_input: bool = False


def try_block(block: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> Trial:
    """Run `forward` on two samples, unseen by hooks and leaving statistics and random draws as they were."""
    inner = list(block.modules())[1:]
    if set(sharding.sharded_modules(block)) - {block} or any(map(nn.parameter.is_lazy, block.parameters())):
        return Trial()  # these need their hooks
    x = x[:2].detach()
    with (
        Overrides() as overrides,
        torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # apart from any checkpointing
    ):
        for layer in (block, *inner):
            overrides.set(layer, "_buffers", {n: b if b is None else b.clone() for n, b in layer._buffers.items()})
        for layer in inner:
            overrides.set(layer, "_forward_hooks", {})
            overrides.set(layer, "_forward_pre_hooks", {})
        try:
            output = forward(x.clone())
        except RuntimeError:  # it is tied to the size of the batch
            return Trial()
    if not isinstance(output, Tensor) or output.shape != x.shape:
        return Trial()
    # A layer on the shortcut may start as the identity, but then its weights ask for a gradient.
    return Trial(True, not output.requires_grad and torch.equal(output, x.to(output.dtype)))
