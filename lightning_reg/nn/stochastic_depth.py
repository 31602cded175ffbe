"""Dropping residual blocks for some samples, without computing them for those samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.functional.devices import to_device
from lightning_reg.nn.overrides import Overrides

# Where timm's blocks pass a branch just before adding it, whatever rate they were built with.
_SLOTS = ("drop_path", "drop_path1", "drop_path2")


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the innermost modules that have timm's slot for dropping a branch, in order."""

    def has_slot(layer: nn.Module) -> bool:
        return getattr(layer, "has_skip", True) and bool(_slots(layer) or _last_norm(layer))

    candidates = [layer for layer in module.modules() if has_slot(layer)]
    return [layer for layer in candidates if sum(map(has_slot, layer.modules())) == 1]


def draw_kept(batch_size: int, rate: float) -> Tensor | None:
    """Return the rows that go through a block, or None for all.

    The count is fixed, so that shapes are stable, and at least two, so that BatchNorm works. A rate too low
    to drop one sample in every batch drops one in some.
    """
    expected = batch_size * rate
    dropped = round(expected) if expected >= 1 else int(torch.rand((), device="cpu") < expected)
    kept = max(2, batch_size - dropped)
    return torch.randperm(batch_size, device="cpu")[:kept] if kept < batch_size else None


class _BranchScale(nn.Module):
    """Sits in a block's slot, and multiplies the branch by a number or by one number a sample."""

    def __init__(self) -> None:
        super().__init__()
        self.factor: float | Tensor | None = None

    def forward(self, branch: Tensor) -> Tensor:
        if self.factor is None:
            return branch
        return branch * (_per_sample(self.factor, branch) if isinstance(self.factor, Tensor) else self.factor)


class DroppedBlock:
    """Takes the place of a residual block's `forward` until `overrides` is undone."""

    def __init__(self, block: nn.Module, overrides: Overrides) -> None:
        self.block = block
        self.rate = 0.0
        # A compiled graph would be rebuilt for each new number, so it reads this instead.
        self.keep_probability = torch.ones((), device=next(block.parameters(), torch.empty(0)).device)
        self.has_slots = bool(_slots(block) or _last_norm(block))
        projects = (getattr(block, name, None) for name in ("downsample", "shortcut"))
        self.changes_shape = any(isinstance(p, nn.Module) and not isinstance(p, nn.Identity) for p in projects)
        # A single branch may be followed by an activation, as in ResNet, so it is scaled inside the block.
        self._scales_inside = _slots(block) == ["drop_path"] or _last_norm(block) is not None
        self._forward: Callable[..., Any] = block.forward
        self._scale = _BranchScale()
        for layer in block.modules():
            if type(layer).__module__ == "torchvision.ops.stochastic_depth":
                overrides.set(layer, "p", 0.0)
        for slot in _slots(block):
            overrides.set(block, slot, self._scale)
        if norm := _last_norm(block):
            overrides.set(norm, "forward", partial(_then, norm.forward, self._scale))
        forward: Callable[..., Any] = self.forward
        if (
            isinstance(block, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
            and not block.self_attn.batch_first
        ):
            self._forward, forward = partial(_transposed, self._forward), partial(_transposed, forward)
        overrides.set(block, "forward", forward)

    def set_rate(self, rate: float) -> None:
        if rate != self.rate:
            self.rate = rate
            self.keep_probability.fill_(1 - rate)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.block.training or (self.changes_shape and not self.has_slots):
            return self._forward(x, *args, **kwargs)
        if torch.compiler.is_compiling():
            kept_mask = torch.rand(len(x), device=x.device) < self.keep_probability
            return self._masked(kept_mask / self.keep_probability, x, *args, **kwargs)
        kept = draw_kept(len(x), self.rate) if self.rate else None
        if kept is None:
            return self._forward(x, *args, **kwargs)
        kept = to_device(kept, x.device)
        scale = len(x) / len(kept)
        # Another argument, such as an attention mask, may have a row for each sample too.
        alone = all(value is None or isinstance(value, int | float | str) for value in (*args, *kwargs.values()))
        if alone and not self.changes_shape:
            inputs = _rows_first(x).index_select(0, kept)
            inputs = _rows_back(inputs, x)
            outputs = self._run(scale if self._scales_inside else None, inputs, *args, **kwargs)
            if self._fits(outputs, inputs):
                if not self._scales_inside:
                    outputs = torch.lerp(inputs.to(outputs.dtype), outputs, scale)
                merged = _rows_first(x).to(outputs.dtype).index_copy(0, kept, _rows_first(outputs, x))
                return _rows_back(merged, x)
        return self._masked(torch.zeros(len(x), device=x.device).index_fill_(0, kept, scale), x, *args, **kwargs)

    def _masked(self, factors: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        inside = self.has_slots and (self._scales_inside or self.changes_shape)
        outputs = self._run(factors if inside else None, x, *args, **kwargs)
        if inside or not self._fits(outputs, x):
            return outputs
        return torch.lerp(x.to(outputs.dtype), outputs, _per_sample(factors, outputs))

    def _run(self, factor: float | Tensor | None, *args: Any, **kwargs: Any) -> Any:
        self._scale.factor = factor
        try:
            return self._forward(*args, **kwargs)
        finally:
            self._scale.factor = None

    def _fits(self, outputs: Any, inputs: Tensor) -> bool:
        if not isinstance(outputs, Tensor) or outputs.shape != inputs.shape:
            self.changes_shape = True
        return not self.changes_shape


def _slots(block: nn.Module) -> list[str]:
    present = [slot for slot in _SLOTS if hasattr(block, slot)]
    return [slot for slot in present if isinstance(getattr(block, slot), nn.Module | None)]


def _last_norm(block: nn.Module) -> nn.Module | None:
    """Return where the branch of one of torchvision's ResNet blocks ends. They have no slot."""
    is_theirs = any(kind.__module__ == "torchvision.models.resnet" for kind in type(block).__mro__)
    return getattr(block, "bn3", getattr(block, "bn2", None)) if is_theirs else None


def _then(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return second(first(x))


def _transposed(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(x.transpose(0, 1), *args, **kwargs).transpose(0, 1)


def _per_sample(factors: Tensor, like: Tensor) -> Tensor:
    return factors.to(like.dtype).view(-1, *[1] * (like.ndim - 1))


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _rows_first(x: Tensor, like: Tensor | None = None) -> Tensor:
    """View a channels-last batch in the order of its memory: indexing it then copies whole rows."""
    return x.permute(0, 2, 3, 1) if _is_channels_last(x if like is None else like) else x


def _rows_back(rows: Tensor, like: Tensor) -> Tensor:
    return rows.permute(0, 3, 1, 2) if _is_channels_last(like) else rows
