"""What the transforms of waveforms and spectrograms share: padded batches, with time along the last axis."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives.plans import Array


def checked_lengths(x: Tensor, lengths: Any, dimensions: int, name: str) -> Array:
    if not isinstance(x, Tensor) or x.ndim != dimensions or not x.is_floating_point():
        form = "N×T" if dimensions == 2 else "N×F×T"
        got = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(
            f"{name} takes a batch of floats of shape {form}, got {got}. For one, call transform(x[None])[0]."
        )
    if lengths is None:
        return np.full(len(x), x.shape[-1])
    lengths = torch.as_tensor(lengths).cpu().numpy().astype(np.int64)
    if lengths.shape != (len(x),) or (lengths < 0).any() or (lengths > x.shape[-1]).any():
        raise ValueError(f"{name} takes one length from 0 to {x.shape[-1]} for each of the {len(x)} samples.")
    return lengths


def within(lengths: Tensor, like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], device=like.device) < lengths[:, None]


def read_at(x: Tensor, places: Tensor) -> Tensor:
    """Interpolate along the last dimension, at N×T' places that all other dimensions share."""
    places = places.clamp(0, x.shape[-1] - 1).view(len(x), *[1] * (x.ndim - 2), -1)
    before = places.long()
    ends = (x.gather(-1, at.expand(*x.shape[:-1], -1)) for at in (before, (before + 1).clamp_(max=x.shape[-1] - 1)))
    return torch.lerp(next(ends), next(ends), (places - before).to(x.dtype))
