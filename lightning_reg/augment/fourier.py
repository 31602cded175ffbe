"""The short-time Fourier transform and its inverse, for batches whose shape changes from step to step.

They give what `torch.stft` and `torch.istft` give. On a GPU those plan anew for each shape, and the inverse waits.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F


def frame_count(samples: int, window_size: int, hop: int) -> int:
    return (samples - window_size % 2) // hop + 1


def short_time_spectra(waves: Tensor, window: Tensor, hop: int) -> Tensor:
    """Return N×frames×bins. A frame is centred on every `hop`-th sample."""
    frames = F.pad(waves, (len(window) // 2,) * 2).unfold(1, len(window), hop)
    return _of_each_frame(torch.fft.rfft, frames * window)


def overlap_add(spectra: Tensor, window: Tensor, hop: int, length: int) -> Tensor:
    """Return the N×`length` waveforms that have these `short_time_spectra`."""
    count, size = spectra.shape[1], len(window)
    frames = _of_each_frame(partial(torch.fft.irfft, n=size), spectra) * window
    waves, envelope = (
        torch.ops.aten.unfold_backward(parts, (len(parts), size + hop * (count - 1)), 1, size, hop)
        for parts in (frames, window.square().expand(1, count, size))
    )
    kept = slice(size // 2, size // 2 + length)
    return waves[:, kept] / envelope[:, kept]


def _of_each_frame(transform: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
    if frames.is_cpu:
        return transform(frames)
    # Filled up to a power of two, a run's batches share a few plans.
    count = frames.shape[:2].numel()
    filled = F.pad(frames.flatten(0, 1), (0, 0, 0, (1 << count.bit_length()) - count))
    return transform(filled)[:count].unflatten(0, frames.shape[:2])
