"""Transforms of N×T waveforms. `lengths` marks where each one's padding starts."""

import math
from typing import Annotated, Any, overload

import numpy as np
import torch
from annotated_types import Ge, Le
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.augment import draws
from lightning_reg.augment.base import Finite, Transform, as_range
from lightning_reg.augment.fourier import frame_count, overlap_add, short_time_spectra
from lightning_reg.augment.primitives.plans import Array
from lightning_reg.augment.signals import checked_lengths, read_at, within
from lightning_reg.core.arguments import Probability, checked
from lightning_reg.core.strength import Strength
from lightning_reg.functional.devices import upload

Rate = Annotated[float, Ge(0.25), Le(4)]
Semitones = Annotated[float, Ge(-24), Le(24)]
Window = Annotated[int, Ge(16)]


def _frames_to_read(x: Tensor, rates: Array, length: int, window_size: int) -> Array:
    """Return the place among the frames of `x` of each frame of the stretched waveform."""
    hop = window_size // 4
    return np.minimum(np.arange(length // hop + 1) * rates[:, None], frame_count(x.shape[1], window_size, hop))


def _stretch(x: Tensor, places: Tensor, length: int, window_size: int, kept_bins: Tensor | None = None) -> Tensor:
    """A phase vocoder: play the frames at `places`, at the same pitch, into `length` samples."""
    hop, window = window_size // 4, torch.hann_window(window_size, device=x.device)
    spectra = F.pad(short_time_spectra(x.float(), window, hop), (0, 0, 0, 2))
    rows, frames = torch.arange(len(x), device=x.device)[:, None], places.long()
    sizes = torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag).sqrt_()
    turns = spectra * (1 / (sizes + 1e-12)) + (sizes == 0)  # unit numbers, which spare a detour through angles
    advances = (turns[:, 1:] * turns[:, :-1].conj())[rows, frames[:, :-1]]
    phases = torch.cat([turns[:, :1], advances], dim=1).cumprod(dim=1)
    sizes = torch.lerp(sizes[rows, frames], sizes[rows, frames + 1], (places - frames)[..., None])
    if kept_bins is not None:
        sizes *= within(kept_bins, sizes)[:, None]
    return overlap_add(phases * sizes, window, hop, length).to(x.dtype)


def _draw(count: int, bounds: tuple[float, float], p: float) -> tuple[Array, Array]:
    """Return the rows to change, and a value for each."""
    rng = draws.generator()
    rows = np.flatnonzero(rng.random(count) < p)
    return rows, rng.uniform(*bounds, len(rows))


class PitchShift(Transform):
    """Raise or lower each waveform by a number of semitones from a range, keeping its length."""

    stage = "waveform"
    p = Strength(high=1, scales=False)

    @checked
    def __init__(
        self, semitones: tuple[Semitones, Semitones] = (-2, 2), p: Probability = 1.0, n_fft: Window = 512
    ) -> None:
        self.semitones, self.p, self.n_fft = as_range("semitones", semitones), p, n_fft

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = checked_lengths(x, lengths, 2, "PitchShift")
        rows, semitones = _draw(len(x), self.semitones, self.p)
        if not len(rows):
            return x.clone()
        factors = 2 ** (semitones / 12)
        length = math.ceil(x.shape[1] * factors.max())
        index, lengths, frames, kept_bins, samples = upload(
            x.device,
            rows,
            lengths[rows],
            _frames_to_read(x, 1 / factors, length, self.n_fft),
            np.ceil(1 / factors * (self.n_fft // 2 + 1)),  # what would rise past the Nyquist frequency is dropped
            np.arange(x.shape[1]) * factors[:, None],
        )
        shifted = read_at(_stretch(x[index], frames, length, self.n_fft, kept_bins), samples)
        return x.index_copy(0, index, shifted * within(lengths, x))


class TimeStretch(Transform):
    """Play each waveform faster or slower at the same pitch. The batch is padded to the longest result.

    Given `lengths`, it returns the new ones too.
    """

    stage = "waveform"
    p = Strength(high=1, scales=False)

    @checked
    def __init__(self, rate: tuple[Rate, Rate] = (0.8, 1.25), p: Probability = 1.0, n_fft: Window = 512) -> None:
        self.rate, self.p, self.n_fft = as_range("rate", rate), p, n_fft

    @overload
    def __call__(self, x: Tensor) -> Tensor: ...
    @overload
    def __call__(self, x: Tensor, lengths: Any) -> tuple[Tensor, Tensor]: ...
    def __call__(self, x: Tensor, lengths: Any = None) -> Any:
        new_lengths = checked_lengths(x, lengths, 2, "TimeStretch")
        rows, logarithms = _draw(len(x), (math.log(self.rate[0]), math.log(self.rate[1])), self.p)
        rates = np.exp(logarithms)
        new_lengths[rows] = np.rint(new_lengths[rows] / rates)
        out = F.pad(x, (0, int(new_lengths.max(initial=1)) - x.shape[1]))
        if len(rows):
            frames = _frames_to_read(x, rates, out.shape[1], self.n_fft)
            index, ends, places = upload(x.device, rows, new_lengths[rows], frames)
            out[index] = _stretch(x[index], places, out.shape[1], self.n_fft) * within(ends, out)
        return out if lengths is None else (out, torch.from_numpy(new_lengths))


class AddNoise(Transform):
    """Add white noise at a signal-to-noise ratio, in decibels, drawn from a range."""

    stage = "waveform"
    p = Strength(high=1, scales=False)

    @checked
    def __init__(self, snr_db: Finite | tuple[Finite, Finite] = (10, 30), p: Probability = 1.0) -> None:
        self.snr_db, self.p = as_range("snr_db", snr_db if isinstance(snr_db, tuple) else (snr_db, snr_db)), p

    def __call__(self, x: Tensor, lengths: Any = None) -> Tensor:
        lengths = checked_lengths(x, lengths, 2, "AddNoise")
        rows, ratios = _draw(len(x), self.snr_db, self.p)
        index, lengths, levels = upload(x.device, rows, lengths[rows], 10 ** (-ratios / 20))
        real = within(lengths, x)
        noise = draws.normal((len(rows), x.shape[1]), x) * real
        equally_loud = (x[index] * real).norm(dim=1) / noise.norm(dim=1).clamp(min=1e-12)
        gains = equally_loud * levels.to(x.dtype)
        return x.index_add(0, index, noise * gains[:, None])
