"""Random bits as a function of a seed and a position, so that noise is the same on every device."""

import torch
from torch import Tensor

# SplitMix64's constants, as signed numbers because torch has no arithmetic on uint64.
_STRIDE, _FIRST, _SECOND = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def random_words(seed: int, start: int, stop: int, device: torch.device | str) -> Tensor:
    """Return entries `start` to `stop` of the seed's stream of uniform int16."""
    state = torch.arange(start // 4, stop // 4 + 1, device=device).mul_(_STRIDE).add_(seed)
    state = _fold(_fold(_fold(state, 30).mul_(_FIRST), 27).mul_(_SECOND), 31)
    return state.view(torch.int16)[start % 4 :][: stop - start]


def _fold(state: Tensor, bits: int) -> Tensor:
    # The mask clears the sign bits that a signed shift brings in.
    return state.bitwise_xor_((state >> bits).bitwise_and_((1 << (64 - bits)) - 1))
