"""Audio clips as log-mel spectrograms."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import soundfile
import soxr
import torch
from annotated_types import Ge, Le
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.arguments import NonNegative, checked
from lightning_reg.augment import Compose
from lightning_reg.data.base import DataModule, Encoder, Source, given_splits
from lightning_reg.data.folders import groups_from_names, input_batches, scan_class_folders
from lightning_reg.data.labels import read_datasets
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.splits import Index, Rows, spread
from lightning_reg.errors import ArgumentError, InputError

SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".m4a", ".aac"})
MAX_SECONDS = 3600
_HOP_SECONDS, _WINDOW_SECONDS = 0.01, 0.025

Waves = tuple[Tensor, Tensor]  # N×T, and the true lengths


def _open(path: str) -> soundfile.SoundFile:
    try:
        file = soundfile.SoundFile(path)
    except soundfile.SoundFileError:
        raise InputError(f"Cannot read the clip {path!r}: it is damaged, or not WAV, FLAC, OGG, MP3 or AIFF.") from None
    if not 0 < file.frames <= MAX_SECONDS * file.samplerate:
        file.close()
        raise InputError(f"The clip {path!r} is empty, or longer than the limit of {MAX_SECONDS} seconds.")
    return file


def read_clip(clip: Any, sample_rate: int) -> np.ndarray:
    """Return a file in mono at `sample_rate`. A waveform, T or C×T, is taken to be at that rate already."""
    if isinstance(clip, str | Path):
        with _open(str(clip)) as file:
            try:
                wave = file.read(dtype="float32", always_2d=True).mean(axis=1)
            except soundfile.SoundFileError as error:
                raise InputError(f"Cannot read the clip {str(clip)!r}: {error}") from None
            wave = wave if file.samplerate == sample_rate else soxr.resample(wave, file.samplerate, sample_rate)
    else:
        wave = np.atleast_2d(np.asarray(clip, np.float32))
        wave = wave.mean(axis=int(np.argmin(wave.shape)))
    if not np.isfinite(wave).all():
        raise InputError(f"The clip {str(clip)[:200]!r} holds samples that are not numbers.")
    # Loudness tells of the microphone more than of the sound.
    return wave / max(1e-5, float(np.abs(wave).max(initial=0)))


@functools.cache
def _mel_filters(sample_rate: int, fft_size: int, n_mels: int) -> Tensor:
    """Triangles that are evenly spaced on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(fft_size, 1 / sample_rate) / 700)
    centres = np.linspace(0, mels[-1], n_mels + 2)
    return torch.from_numpy((1 - np.abs(mels - centres[1:-1, None]) / centres[1]).clip(0)).float()


@dataclass
class AudioEncoder(Encoder):
    kind = "audio"

    sample_rate: int
    samples: int
    mean: list[float]  # of each mel band
    std: float

    @property
    def _hop(self) -> int:
        return round(_HOP_SECONDS * self.sample_rate)

    def pad(self, clips: Sequence[np.ndarray], at_random: bool = False) -> Waves:
        """Cut long clips, at their middle or at random, and pad short ones."""
        places = torch.rand(len(clips)).tolist() if at_random else [0.5] * len(clips)
        waves = np.zeros((len(clips), self.samples), np.float32)
        for wave, clip, place in zip(waves, clips, places, strict=True):
            start = round(place * max(0, len(clip) - self.samples))
            wave[: len(clip)] = clip[start : start + self.samples]
        return torch.from_numpy(waves), torch.tensor([min(len(clip), self.samples) for clip in clips])

    def spectrograms(self, waves: Tensor, lengths: Tensor) -> Waves:
        """Return N×F×T, which is 0 in the padding, and the true lengths in frames."""
        window = torch.hann_window(round(_WINDOW_SECONDS * self.sample_rate), device=waves.device)
        fft_size = 1 << (len(window) - 1).bit_length()
        waves = F.pad(waves, (0, self.samples - waves.shape[1]))
        spectra = torch.stft(
            waves, fft_size, self._hop, len(window), window, pad_mode="constant", return_complex=True
        ).mT
        filters = _mel_filters(self.sample_rate, fft_size, len(self.mean)).to(waves.device)
        levels = (torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag) @ filters.T + 1e-4).log_()
        frames = lengths.clamp(max=self.samples) // self._hop + 1
        real = torch.arange(levels.shape[1]) < frames[:, None]
        return ((levels - levels.new_tensor(self.mean)) / self.std * real[..., None].to(levels)).mT.contiguous(), frames

    def batches(self, source: Any, batch_size: int) -> Iterator[tuple[list[str] | None, Tensor]]:
        for names, clips in input_batches(source, SUFFIXES, batch_size):
            yield (
                names,
                self.spectrograms(*self.pad([read_clip(clip, self.sample_rate) for clip in clips]))[0][:, None],
            )

    def example(self) -> Tensor:
        return torch.randn(
            2, 1, len(self.mean), self.samples // self._hop + 1, generator=torch.Generator().manual_seed(0)
        )

    def model_args(self) -> dict[str, Any]:
        return {"in_chans": 1, "n_mels": len(self.mean)}

    def display(self, x: Tensor) -> np.ndarray:
        from matplotlib import colormaps

        return colormaps["magma"](x[:, 0].flip(1).numpy() / 5 + 0.4, bytes=True)[..., :3]


class AudioDataModule(DataModule[AudioEncoder]):
    """Class folders of clips, or a `Dataset` of (waveform, label), as `N×1×F×T` log-mel spectrograms.

    Args:
        path: Laid out as for `ImageDataModule`. Clips may differ in format, rate, depth, channels and length.
        sample_rate: By default the training clips' usual one, up to 16 kHz. A `Dataset`'s waveforms are at this rate.
        duration: Seconds that each clip is cut or padded to. By default enough for 95% of them, up to 10.
        n_mels: F.
        transform: Training augmentation of waveforms, of spectrograms, or mixing. Any other callable gets `N×T`.
        group: A regular expression on file names. Files with the same match, such as a speaker, stay in one split.
        cache_gb: The memory for decoded clips. If they do not fit, they are read again each epoch.
        **shared: The arguments of `DataModule`.
    """

    encoder_class = AudioEncoder

    @checked
    def __init__(
        self,
        path: Source,
        *,
        sample_rate: Annotated[int, Ge(1000), Le(384_000)] | None = None,
        duration: Annotated[float, Ge(0.05), Le(MAX_SECONDS)] | None = None,
        n_mels: Annotated[int, Ge(8), Le(256)] = 40,
        transform: Any = None,
        val_path: Source | None = None,
        test_path: Source | None = None,
        group: str | None = None,
        cache_gb: NonNegative = 2.0,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if sample_rate is None and not isinstance(path, str | Path):
            raise ArgumentError("sample_rate", "is needed with a Dataset: it is the rate of its waveforms.")
        self.path, self.val_path, self.test_path, self.group = path, val_path, test_path, group
        self.sample_rate, self.duration, self.n_mels = sample_rate, duration, n_mels
        self.transform, self.cache_gb = transform, cache_gb

    @cached_property
    def _source(self) -> tuple[Any, Index]:
        return remembered(_find_clips, self.path, self.val_path, self.test_path, self.group)

    def _read_index(self) -> Index:
        return self._source[1]

    def _fit_encoder(self) -> AudioEncoder:
        sources = [self._source[0][row] for row in spread(self.splits["train"], 256)]
        rate = self.sample_rate or min(16_000, int(np.median(list(map(_sample_rate, sources)))))
        clips = [read_clip(source, rate)[: 60 * rate].copy() for source in sources]
        lengths = list(map(len, clips))
        samples = (
            round(self.duration * rate)
            if self.duration
            else int(np.clip(np.quantile(lengths, 0.95), rate / 10, 10 * rate))
        )
        self._mean_seconds = float(np.mean(lengths)) / rate
        plain = AudioEncoder(rate, samples, [0.0] * self.n_mels, 1.0)
        levels, frames = plain.spectrograms(*plain.pad(clips))
        levels = levels.mT[torch.arange(levels.shape[2]) < frames[:, None]]
        mean = levels.mean(dim=0)
        return replace(plain, mean=mean.tolist(), std=max(1e-3, float((levels - mean).std())))

    def _streams(self, split: str) -> bool:
        return self.encoder.sample_rate * self._mean_seconds * 4 * len(self.index.targets) > self.cache_gb * 2**30

    def _make_stages(self, split: str) -> Stages:
        encoder, clips = self.encoder, self._source[0]
        held = None if self._streams(split) else remembered(_read_all, clips, self.splits[split], encoder.sample_rate)
        steps = self._transforms_by_stage("waveform", "spectrogram", "mix")
        pipeline = _Pipeline(encoder, clips, held, steps if split == "train" else {})
        return Stages(pipeline.load, pipeline.augment, Compose(steps["mix"] if split == "train" else []))


@dataclass
class _Pipeline:
    encoder: AudioEncoder
    clips: Any
    held: dict[int, np.ndarray] | None
    steps: dict[str, list[Any]]  # empty in evaluation

    def load(self, rows: Rows) -> tuple[Tensor, np.ndarray]:
        rate = self.encoder.sample_rate
        clips = [self.held[row] if self.held else read_clip(self.clips[row], rate) for row in rows.tolist()]
        waves, lengths = self.encoder.pad(clips, at_random=bool(self.steps))
        return waves, lengths.numpy()  # not a tensor, so that it stays on the host

    def augment(self, batch: tuple[Tensor, Any]) -> Tensor:
        waves, lengths = batch
        for step in self.steps.get("waveform", ()):
            result = step(waves, lengths) if hasattr(step, "stage") else step(waves)
            waves, lengths = result if isinstance(result, tuple) else (result, lengths)
        spectrograms, frames = self.encoder.spectrograms(waves, torch.as_tensor(lengths))
        for step in self.steps.get("spectrogram", ()):
            spectrograms = step(spectrograms, frames)
        return spectrograms[:, None]


def _find_clips(path: Any, val_path: Any, test_path: Any, group: str | None) -> tuple[Any, Index]:
    given = given_splits(path, val_path, test_path)
    if not isinstance(path, str | Path):
        return read_datasets(given, group)
    files, index = scan_class_folders(given, SUFFIXES)
    index.groups = groups_from_names(files, group) if group else None
    return files, index


def _read_all(clips: Any, rows: Rows, sample_rate: int) -> dict[int, np.ndarray]:
    return {row: read_clip(clips[row], sample_rate) for row in rows.tolist()}


def _sample_rate(path: str) -> int:
    with _open(path) as file:
        return file.samplerate
