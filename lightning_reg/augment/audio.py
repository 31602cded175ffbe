"""Transforms of N×T waveforms and N×F×T spectrograms. `lengths` marks where each one's padding starts."""

import math
from typing import Annotated, Any, overload

import numpy as np
import torch
from annotated_types import Ge, Le
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.arguments import Count, Positive, Probability, checked
from lightning_reg.augment import draws
from lightning_reg.augment.base import Finite, Transform, as_range
from lightning_reg.augment.primitives.plans import Array
from lightning_reg.errors import ArgumentError

Rate = Annotated[float, Ge(0.25), Le(4)]
Semitones = Annotated[float, Ge(-24), Le(24)]
Window = Annotated[int, Ge(16)]


def _lengths(x: Tensor, lengths: Any, dimensions: int, name: str) -> Array:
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


def _on(values: Array, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(like.device, dtype, non_blocking=True)


def _within(lengths: Array, like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], device=like.device) < _on(lengths, like)[:, None]


def _read_at(x: Tensor, places: Tensor) -> Tensor:
    """Interpolate along the last dimension, at N×T' places that all other dimensions share."""
    places = places.clamp(0, x.shape[-1] - 1).view(len(x), *[1] * (x.ndim - 2), -1)
    before = places.long()
    ends = (x.gather(-1, at.expand(*x.shape[:-1], -1)) for at in (before, (before + 1).clamp_(max=x.shape[-1] - 1)))
    return torch.lerp(next(ends), next(ends), (places - before).to(x.dtype))


def _stretch(x: Tensor, rates: Array, length: int, window_size: int, cutoffs: Array | None = None) -> Tensor:
    """A phase vocoder: play each waveform `rate` times as fast at the same pitch, into `length` samples."""
    hop, window = window_size // 4, torch.hann_window(window_size, device=x.device)
    spectra = torch.stft(x.float(), window_size, hop, window=window, pad_mode="constant", return_complex=True).mT
    spectra = F.pad(spectra, (0, 0, 0, 2))
    places = _on(np.minimum(np.arange(length // hop + 1) * rates[:, None], spectra.shape[1] - 2), x, torch.float32)
    rows, frames = torch.arange(len(x), device=x.device)[:, None], places.long()
    sizes = torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag).sqrt_()
    turns = spectra * (1 / (sizes + 1e-12)) + (sizes == 0)  # unit numbers, which spare a detour through angles
    advances = (turns[:, 1:] * turns[:, :-1].conj())[rows, frames[:, :-1]]
    phases = torch.cat([turns[:, :1], advances], dim=1).cumprod(dim=1)
    sizes = torch.lerp(sizes[rows, frames], sizes[rows, frames + 1], (places - frames)[..., None])
    if cutoffs is not None:
        sizes *= _within(np.ceil(cutoffs * sizes.shape[-1]), sizes)[:, None]
    return torch.istft((phases * sizes).mT, window_size, hop, window=window, length=length).to(x.dtype)


def _draw(count: int, bounds: tuple[float, float], p: float) -> tuple[Array, Array]:
    """Return the rows to change, and a value for each."""
    rng = draws.generator()
    rows = np.flatnonzero(rng.random(count) < p)
    return rows, rng.uniform(*bounds, len(rows))


class PitchShift(Transform):
    """Raise or lower each waveform by a number of semitones from a range, keeping its length."""

    stage = "waveform"

    @checked
    def __init__(
        self, semitones: tuple[Semitones, Semitones] = (-2, 2), p: Probability = 1.0, n_fft: Window = 512
    ) -> None:
        self.semitones, self.p, self.n_fft = as_range("semitones", semitones), p, n_fft

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = _lengths(x, lengths, 2, "PitchShift")
        rows, semitones = _draw(len(x), self.semitones, self.p)
        if not len(rows):
            return x.clone()
        factors, index = 2 ** (semitones / 12), _on(rows, x)
        # What would rise past the Nyquist frequency is dropped first.
        slowed = _stretch(x[index], 1 / factors, math.ceil(x.shape[1] * factors.max()), self.n_fft, 1 / factors)
        shifted = _read_at(slowed, _on(np.arange(x.shape[1]) * factors[:, None], x, torch.float32))
        return x.index_copy(0, index, shifted * _within(lengths[rows], x))


class TimeStretch(Transform):
    """Play each waveform faster or slower at the same pitch. The batch is padded to the longest result.

    Given `lengths`, it returns the new ones too.
    """

    stage = "waveform"

    @checked
    def __init__(self, rate: tuple[Rate, Rate] = (0.8, 1.25), p: Probability = 1.0, n_fft: Window = 512) -> None:
        self.rate, self.p, self.n_fft = as_range("rate", rate), p, n_fft

    @overload
    def __call__(self, x: Tensor) -> Tensor: ...
    @overload
    def __call__(self, x: Tensor, lengths: Any) -> tuple[Tensor, Tensor]: ...
    def __call__(self, x: Tensor, lengths: Any = None) -> Any:
        new_lengths = _lengths(x, lengths, 2, "TimeStretch")
        rows, logarithms = _draw(len(x), (math.log(self.rate[0]), math.log(self.rate[1])), self.p)
        rates, index = np.exp(logarithms), _on(rows, x)
        new_lengths[rows] = np.rint(new_lengths[rows] / rates)
        out = F.pad(x, (0, int(new_lengths.max(initial=1)) - x.shape[1]))
        if len(rows):
            out[index] = _stretch(x[index], rates, out.shape[1], self.n_fft) * _within(new_lengths[rows], out)
        return out if lengths is None else (out, torch.from_numpy(new_lengths))


class AddNoise(Transform):
    """Add white noise at a signal-to-noise ratio, in decibels, drawn from a range."""

    stage = "waveform"

    @checked
    def __init__(self, snr_db: Finite | tuple[Finite, Finite] = (10, 30), p: Probability = 1.0) -> None:
        self.snr_db, self.p = as_range("snr_db", snr_db if isinstance(snr_db, tuple) else (snr_db, snr_db)), p

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = _lengths(x, lengths, 2, "AddNoise")
        rows, ratios = _draw(len(x), self.snr_db, self.p)
        index, real = _on(rows, x), _within(lengths[rows], x)
        noise = draws.normal((len(rows), x.shape[1]), x) * real
        gains = (
            (x[index] * real).norm(dim=1) / noise.norm(dim=1).clamp(min=1e-12) * _on(10 ** (-ratios / 20), x, x.dtype)
        )
        return x.index_add(0, index, noise * gains[:, None])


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
        freq_masks: Count = 2,
        freq_width: Count = 8,
        time_masks: Count = 2,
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
        lengths = _lengths(x, lengths, 3, "SpecAugment")
        rng, bins = draws.generator(), np.full(len(x), x.shape[1])
        out = self._warped(x, lengths, rng) if self.time_warp else x.clone()
        bands = _spans(rng, self.freq_masks, bins, np.minimum(self.freq_width, bins))
        spans = _spans(rng, self.time_masks, lengths, np.minimum(self.time_width, self.time_share * lengths))
        if out.is_cpu and not out.requires_grad and out.dtype != torch.bfloat16:
            # Slices write only what is masked, where a mask would pass over every cell.
            for cells, length, own_bands, own_spans in zip(
                out.numpy(), lengths.tolist(), bands.tolist(), spans.tolist(), strict=True
            ):
                for start, end in own_bands:
                    cells[start:end, :length] = self.value
                for start, end in own_spans:
                    cells[:, start:end] = self.value
            return out
        in_band, in_span = (_on(_covered(s, size), x) for s, size in zip((bands, spans), x.shape[1:], strict=True))
        return out.masked_fill((in_band[:, :, None] & _within(lengths, x)[:, None]) | in_span[:, None], self.value)

    def _warped(self, x: Tensor, lengths: Array, rng: np.random.Generator) -> Tensor:
        last = np.maximum(lengths - 1, 1)[:, None]
        reach = np.minimum(self.time_warp, last / 3)
        source = reach + 1e-3 + rng.random(last.shape) * (last - 2 * reach - 2e-3)
        target = source + reach * rng.uniform(-1, 1, last.shape)
        frames = np.arange(x.shape[2])
        places = np.where(
            frames < target, frames * source / target, last - (last - frames) * (last - source) / (last - target)
        )
        return _read_at(x, _on(np.where(frames < lengths[:, None], places, frames), x, torch.float32))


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

    @checked
    def __init__(self, std: Positive = 0.3, knots: Annotated[int, Ge(2)] = 5) -> None:
        self.std, self.knots = std, knots

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = _lengths(x, lengths, 3, "RandomEqualizer")
        knots = _on(draws.generator().normal(0, self.std, (len(x), 1, self.knots)), x, x.dtype)
        curves = F.interpolate(knots, x.shape[1], mode="linear", align_corners=True).mT
        return torch.addcmul(x, curves, _within(lengths, x)[:, None].to(x.dtype))
