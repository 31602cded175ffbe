"""The DataModule for audio."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Le
from torch import Tensor

from lightning_reg.augment import Compose, Transform
from lightning_reg.core.arguments import NonNegative, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.data.audio.decode import MAX_SECONDS, SUFFIXES, read_clip, sample_rate_of
from lightning_reg.data.audio.encoder import AudioEncoder
from lightning_reg.data.base import DataModule, Source, given_splits
from lightning_reg.data.folders import groups_from_names, scan_class_folders
from lightning_reg.data.labels import read_datasets
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.splits import Index, Rows, spread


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
        rate = self.sample_rate or min(16_000, int(np.median(list(map(sample_rate_of, sources)))))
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
        for step in self._taking_part("waveform"):
            result = step(waves, lengths) if hasattr(step, "stage") else step(waves)
            waves, lengths = result if isinstance(result, tuple) else (result, lengths)
        spectrograms, frames = self.encoder.spectrograms(waves, torch.as_tensor(lengths))
        for step in self._taking_part("spectrogram"):
            spectrograms = step(spectrograms, frames)
        return spectrograms[:, None]

    def _taking_part(self, stage: str) -> list[Any]:
        return [step for step in self.steps.get(stage, ()) if not (isinstance(step, Transform) and step.is_skipped())]


def _find_clips(path: Any, val_path: Any, test_path: Any, group: str | None) -> tuple[Any, Index]:
    given = given_splits(path, val_path, test_path)
    if not isinstance(path, str | Path):
        return read_datasets(given, group)
    files, index = scan_class_folders(given, SUFFIXES)
    index.groups = groups_from_names(files, group) if group else None
    return files, index


def _read_all(clips: Any, rows: Rows, sample_rate: int) -> dict[int, np.ndarray]:
    return {row: read_clip(clips[row], sample_rate) for row in rows.tolist()}
