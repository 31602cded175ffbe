"""Dropping residual blocks for some samples, without computing them for those samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.functional.devices import to_device
from lightning_reg.nn.modes import is_learning
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.residual_blocks import last_norm, slots_of, try_block

_CUT = object()  # as a factor: the branch is replaced by zeros that depend on nothing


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
    """Sits in a block's slots, and multiplies the branch by a number or by one number a sample."""

    def __init__(self) -> None:
        super().__init__()
        self.factor: Any = None

    def forward(self, branch: Tensor) -> Tensor:
        if self.factor is None:
            return branch
        if self.factor is _CUT:
            return torch.zeros_like(branch)
        return branch * (_per_sample(self.factor, branch) if isinstance(self.factor, Tensor) else self.factor)


class DroppedBlock:
    """Takes the place of a residual block's `forward` until `overrides` is undone.

    Branches are masked in the block's slots, as timm does it, and a block without slots is masked as a whole. Where
    that gives a dropped sample back as it came, the block is not computed for it.

    Attributes:
        is_woken: Whether it drops although the block is in evaluation mode.
        has_acted: Whether it has run in a pass in which it could drop.
    """

    def __init__(self, block: nn.Module, overrides: Overrides) -> None:
        self.block = block
        self.rate = 0.0
        self.is_woken = self.has_acted = False
        # A compiled graph would be rebuilt for each new number, so it reads this instead.
        self.keep_probability = torch.ones((), device=next(block.parameters(), torch.empty(0)).device)
        slots, norm = slots_of(block), last_norm(block)
        self._has_slots = bool(slots) or norm is not None
        # A single branch may be followed by an activation, as in ResNet, so it is scaled inside the block.
        self._scales_inside = len(slots) == 1 or norm is not None
        self._can_skip: bool | None = None
        self._forward: Callable[..., Any] = block.forward
        self._scale = _BranchScale()
        for slot in slots:
            overrides.set(block, slot, self._scale)
        if norm is not None:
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = _first_tensor([*args, *kwargs.values()])
        if x is None or not (self.block.training or self.is_woken) or not is_learning():
            return self._forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            kept_mask = torch.rand(len(x), device=x.device) < self.keep_probability
            return self._masked(kept_mask / self.keep_probability, x, args, kwargs)
        kept = draw_kept(len(x), self.rate) if self.rate else None
        if kept is None:
            outputs = self._forward(*args, **kwargs)
            self.has_acted |= self._has_slots or _fits(outputs, x)
            return outputs
        kept = to_device(kept, x.device)
        scale = len(x) / len(kept)
        if self._skips(x, args, kwargs):
            self.has_acted = True
            inputs = _rows_back(_rows_first(x).index_select(0, kept), x)
            outputs = self._run(scale if self._scales_inside else None, inputs, *args[1:], **kwargs)
            if not self._scales_inside:
                outputs = torch.lerp(inputs.to(outputs.dtype), outputs, scale)
            merged = _rows_first(x).to(outputs.dtype).index_copy(0, kept, _rows_first(outputs, x))
            return _rows_back(merged, x)
        outputs = self._masked(torch.zeros(len(x), device=x.device).index_fill_(0, kept, scale), x, args, kwargs)
        self.has_acted |= self._has_slots or _fits(outputs, x)
        return outputs

    def _skips(self, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Another argument, such as an attention mask, may have a row for each sample too.
        others = (*args[1:], *kwargs.values())
        if not args or args[0] is not x or not all(isinstance(value, int | float | str | None) for value in others):
            return False
        if self._can_skip is None:
            trial = try_block(self.block, lambda few: self._run(_CUT, few, *args[1:], **kwargs), x)
            self._can_skip = trial.returns_its_input if self._has_slots else trial.keeps_shape
        return self._can_skip

    def _masked(self, factors: Tensor, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._has_slots:
            return self._run(factors, *args, **kwargs)
        outputs = self._forward(*args, **kwargs)
        if not _fits(outputs, x):
            return outputs
        first = outputs if isinstance(outputs, Tensor) else outputs[0]
        masked = torch.lerp(x.to(first.dtype), first, _per_sample(factors, first))
        return masked if isinstance(outputs, Tensor) else type(outputs)((masked, *outputs[1:]))

    def _run(self, factor: Any, *args: Any, **kwargs: Any) -> Any:
        self._scale.factor = factor
        try:
            return self._forward(*args, **kwargs)
        finally:
            self._scale.factor = None


def _first_tensor(values: list[Any] | tuple[Any, ...]) -> Tensor | None:
    first = values[0] if values else None
    if isinstance(first, list | tuple):
        return _first_tensor(first)
    return first if isinstance(first, Tensor) else None


def _fits(outputs: Any, inputs: Tensor) -> bool:
    """Hugging Face's layers may return a tuple that starts with the hidden states."""
    first = outputs[0] if type(outputs) in (tuple, list) and outputs else outputs
    return isinstance(first, Tensor) and first.shape == inputs.shape and inputs.is_floating_point()


def _then(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return second(first(x))


def _transposed(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(x.transpose(0, 1), *args, **kwargs).transpose(0, 1)


def _per_sample(factors: Tensor, like: Tensor) -> Tensor:
    if len(like) != len(factors):  # each sample has been cut into windows
        factors = factors[torch.arange(len(like), device=like.device) * len(factors) // len(like)]
    return factors.to(like.dtype).view(-1, *[1] * (like.ndim - 1))


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _rows_first(x: Tensor, like: Tensor | None = None) -> Tensor:
    """View a channels-last batch in the order of its memory: indexing it then copies whole rows."""
    return x.permute(0, 2, 3, 1) if _is_channels_last(x if like is None else like) else x


def _rows_back(rows: Tensor, like: Tensor) -> Tensor:
    return rows.permute(0, 3, 1, 2) if _is_channels_last(like) else rows
