"""Transforms of N×F×T spectrograms. `lengths` marks where each one's padding starts."""

from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.augment import draws
from lightning_reg.augment.base import Finite, Transform
from lightning_reg.augment.primitives.plans import Array
from lightning_reg.augment.signals import checked_lengths, read_at, within
from lightning_reg.core.arguments import FEW, AtLeastTwo, Count, Positive, Probability, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength
from lightning_reg.functional.devices import upload


class SpecAugment(Transform):
    """Warp each spectrogram in time, and mask bands and spans of it (Park et al., 2019). Padding is left alone.

    Args:
        freq_masks: Masked bands, each up to `freq_width` bins.
        time_masks: Masked spans, each up to `time_width` frames and the share `time_share` of the true length.
        time_warp: The most frames by which a point in the middle is moved.
        value: What masked cells become.
    """

    stage = "spectrogram"

    @checked
    def __init__(
        self,
        freq_masks: Annotated[Count, FEW] = 2,
        freq_width: Count = 8,
        time_masks: Annotated[Count, FEW] = 2,
        time_width: Count = 40,
        time_share: Probability = 0.2,
        time_warp: Count = 0,
        value: Finite = 0.0,
    ) -> None:
        if not (freq_masks * freq_width or time_masks * time_width * time_share or time_warp):
            raise ArgumentError("freq_masks", "and all else are 0, so SpecAugment would do nothing.")
        self.freq_masks, self.freq_width, self.time_masks, self.time_width = (
            freq_masks,
            freq_width,
            time_masks,
            time_width,
        )
        self.time_share, self.time_warp, self.value = time_share, time_warp, value

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = checked_lengths(x, lengths, 3, "SpecAugment")
        rng, bins = draws.generator(), np.full(len(x), x.shape[1])
        frames = self._warped_frames(x.shape[2], lengths, rng) if self.time_warp else None
        bands = _spans(rng, self.freq_masks, bins, np.minimum(self.freq_width, bins))
        spans = _spans(rng, self.time_masks, lengths, np.minimum(self.time_width, self.time_share * lengths))
        if x.is_cpu and not x.requires_grad and x.dtype != torch.bfloat16:
            out = x.clone() if frames is None else read_at(x, *upload(x.device, frames))
            # Slices write only what is masked, where a mask would pass over every cell.
            for cells, length, own_bands, own_spans in zip(
                out.numpy(), lengths.tolist(), bands.tolist(), spans.tolist(), strict=True
            ):
                for start, end in own_bands:
                    cells[start:end, :length] = self.value
                for start, end in own_spans:
                    cells[:, start:end] = self.value
            return out
        covered = _covered(bands, x.shape[1]), _covered(spans, x.shape[2])
        places, lengths, in_band, in_span = upload(x.device, frames, lengths, *covered)
        out = x if places is None else read_at(x, places)
        return out.masked_fill((in_band[:, :, None] & within(lengths, x)[:, None]) | in_span[:, None], self.value)

    def _warped_frames(self, count: int, lengths: Array, rng: np.random.Generator) -> Array:
        last = np.maximum(lengths - 1, 1)[:, None]
        reach = np.minimum(self.time_warp, last / 3)
        source = reach + 1e-3 + rng.random(last.shape) * (last - 2 * reach - 2e-3)
        target = source + reach * rng.uniform(-1, 1, last.shape)
        frames = np.arange(count)
        places = np.where(
            frames < target, frames * source / target, last - (last - frames) * (last - source) / (last - target)
        )
        return np.where(frames < lengths[:, None], places, frames)


def _spans(rng: np.random.Generator, count: int, sizes: Array, widest: Array) -> Array:
    """Return N×count×(start, end)."""
    widths, starts = rng.random((2, len(sizes), count))
    widths = (widths * (widest[:, None] // 1 + 1)).astype(np.int64)
    starts = (starts * (sizes[:, None] - widths + 1)).astype(np.int64)
    return np.stack([starts, starts + widths], axis=2)


def _covered(spans: Array, size: int) -> Array:
    return np.logical_or.reduce((spans[..., :1] <= np.arange(size)) & (np.arange(size) < spans[..., 1:]), axis=1)


class RandomEqualizer(Transform):
    """Add a smooth random curve over frequency to each log spectrogram, as another microphone or room would.

    Args:
        std: Of the curve, in the spectrogram's own units. `AudioDataModule`'s have a spread of 1.
        knots: The points between which it is interpolated.
    """

    stage = "spectrogram"
    std = Strength(scales=False)

    @checked
    def __init__(self, std: Positive = 0.3, knots: AtLeastTwo = 5) -> None:
        self.std, self.knots = std, knots

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = checked_lengths(x, lengths, 3, "RandomEqualizer")
        knots, lengths = upload(x.device, draws.generator().normal(0, self.std, (len(x), 1, self.knots)), lengths)
        curves = F.interpolate(knots.to(x.dtype), x.shape[1], mode="linear", align_corners=True).mT
        return torch.addcmul(x, curves, within(lengths, x)[:, None].to(x.dtype))
