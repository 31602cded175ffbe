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
from lightning_reg.augment.primitives.plans import Array
from lightning_reg.augment.signals import beside, checked_lengths, read_at, within
from lightning_reg.core.arguments import Probability, checked
from lightning_reg.core.strength import Strength

Rate = Annotated[float, Ge(0.25), Le(4)]
Semitones = Annotated[float, Ge(-24), Le(24)]
Window = Annotated[int, Ge(16)]


def _stretch(x: Tensor, rates: Array, length: int, window_size: int, cutoffs: Array | None = None) -> Tensor:
    """A phase vocoder: play each waveform `rate` times as fast at the same pitch, into `length` samples."""
    hop, window = window_size // 4, torch.hann_window(window_size, device=x.device)
    spectra = torch.stft(x.float(), window_size, hop, window=window, pad_mode="constant", return_complex=True).mT
    spectra = F.pad(spectra, (0, 0, 0, 2))
    places = beside(np.minimum(np.arange(length // hop + 1) * rates[:, None], spectra.shape[1] - 2), x, torch.float32)
    rows, frames = torch.arange(len(x), device=x.device)[:, None], places.long()
    sizes = torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag).sqrt_()
    turns = spectra * (1 / (sizes + 1e-12)) + (sizes == 0)  # unit numbers, which spare a detour through angles
    advances = (turns[:, 1:] * turns[:, :-1].conj())[rows, frames[:, :-1]]
    phases = torch.cat([turns[:, :1], advances], dim=1).cumprod(dim=1)
    sizes = torch.lerp(sizes[rows, frames], sizes[rows, frames + 1], (places - frames)[..., None])
    if cutoffs is not None:
        sizes *= within(np.ceil(cutoffs * sizes.shape[-1]), sizes)[:, None]
    return torch.istft((phases * sizes).mT, window_size, hop, window=window, length=length).to(x.dtype)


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
        factors, index = 2 ** (semitones / 12), beside(rows, x)
        # What would rise past the Nyquist frequency is dropped first.
        slowed = _stretch(x[index], 1 / factors, math.ceil(x.shape[1] * factors.max()), self.n_fft, 1 / factors)
        shifted = read_at(slowed, beside(np.arange(x.shape[1]) * factors[:, None], x, torch.float32))
        return x.index_copy(0, index, shifted * within(lengths[rows], x))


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
        rates, index = np.exp(logarithms), beside(rows, x)
        new_lengths[rows] = np.rint(new_lengths[rows] / rates)
        out = F.pad(x, (0, int(new_lengths.max(initial=1)) - x.shape[1]))
        if len(rows):
            out[index] = _stretch(x[index], rates, out.shape[1], self.n_fft) * within(new_lengths[rows], out)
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
        index, real = beside(rows, x), within(lengths[rows], x)
        noise = draws.normal((len(rows), x.shape[1]), x) * real
        equally_loud = (x[index] * real).norm(dim=1) / noise.norm(dim=1).clamp(min=1e-12)
        gains = equally_loud * beside(10 ** (-ratios / 20), x, x.dtype)
        return x.index_add(0, index, noise * gains[:, None])
