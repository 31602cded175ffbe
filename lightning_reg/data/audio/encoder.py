"""Clips as log-mel spectrograms."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.data.audio.decode import SUFFIXES, Clip, read_clip
from lightning_reg.data.encoder import Encoder, Names
from lightning_reg.data.folders import input_batches
from lightning_reg.data.paths import Opening
from lightning_reg.functional.devices import upload

_HOP_SECONDS, _WINDOW_SECONDS = 0.01, 0.025

Waves = tuple[Tensor, Tensor]  # N×T, and the true lengths


@functools.cache
def _mel_filters(sample_rate: int, fft_size: int, n_mels: int) -> np.ndarray:
    """Triangles that are evenly spaced on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(fft_size, 1 / sample_rate) / 700)
    centres = np.linspace(0, mels[-1], n_mels + 2)
    return (1 - np.abs(mels - centres[1:-1, None]) / centres[1]).clip(0).astype(np.float32)


@dataclass
class AudioEncoder(Encoder):
    kind = "audio"

    sample_rate: int
    samples: int
    mean: list[float]  # of each mel band
    std: float
    mends: bool = False  # channels that would cancel, and offsets; format 1 did not

    @property
    def _hop(self) -> int:
        return round(_HOP_SECONDS * self.sample_rate)

    def read(self, source: Any) -> Clip:
        return read_clip(source, self.sample_rate, self.mends)

    def pad(self, clips: Iterable[Clip], at_random: bool = False) -> Waves:
        """Cut long clips, at their middle or at random, and pad short ones. They may be read one at a time."""
        pieces = []
        for clip in clips:
            place = float(torch.rand(1)) if at_random else 0.5
            start = round(place * max(0, len(clip) - self.samples))
            pieces.append(clip[start : start + self.samples].copy())  # a view would keep the whole clip
        waves = np.zeros((len(pieces), self.samples), np.float32)
        for wave, piece in zip(waves, pieces, strict=True):
            wave[: len(piece)] = piece
        return torch.from_numpy(waves), torch.tensor(list(map(len, pieces)))

    def spectrograms(self, waves: Tensor, lengths: Tensor) -> Waves:
        """Return N×F×T, which is 0 in the padding, and the true lengths in frames."""
        window = torch.hann_window(round(_WINDOW_SECONDS * self.sample_rate), device=waves.device)
        fft_size = 1 << (len(window) - 1).bit_length()
        waves = F.pad(waves, (0, self.samples - waves.shape[1]))
        spectra = torch.stft(
            waves, fft_size, self._hop, len(window), window, pad_mode="constant", return_complex=True
        ).mT
        frames = lengths.clamp(max=self.samples) // self._hop + 1
        real = np.arange(spectra.shape[1]) < frames.numpy()[:, None]
        filters, real, mean = upload(
            waves.device, _mel_filters(self.sample_rate, fft_size, len(self.mean)), real, self.mean
        )
        levels = (torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag) @ filters.T + 1e-4).log_()
        return ((levels - mean) / self.std * real[..., None]).mT.contiguous(), frames

    def batches(self, source: Any, batch_size: int, opening: Opening | None = None) -> Iterator[tuple[Names, Tensor]]:
        for names, clips in input_batches(source, SUFFIXES, batch_size):
            yield names, self.spectrograms(*self.pad(map(self.read, clips)))[0][:, None]

    def example(self) -> Tensor:
        return torch.randn(
            2, 1, len(self.mean), self.samples // self._hop + 1, generator=torch.Generator().manual_seed(0)
        )

    def model_args(self) -> dict[str, Any]:
        return {"in_chans": 1, "n_mels": len(self.mean)}

    def display(self, x: Tensor) -> np.ndarray:
        from matplotlib import colormaps

        return colormaps["magma"](x[:, 0].flip(1).numpy() / 5 + 0.4, bytes=True)[..., :3]
