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
from lightning_reg.data.audio import survey
from lightning_reg.data.audio.decode import LONG_SECONDS, MAX_SECONDS, SUFFIXES, Clip, as_frames, read_clip, read_middle
from lightning_reg.data.audio.encoder import AudioEncoder
from lightning_reg.data.base import DataModule, Source, given_splits
from lightning_reg.data.copies import group_copies
from lightning_reg.data.digests import of_array
from lightning_reg.data.folders import scan_class_folders
from lightning_reg.data.labels import read_datasets
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.splits import Index, Rows, spread

_SURVEYED_CLIPS = 256
_SAMPLES_AT_ONCE = 2**21


class AudioDataModule(DataModule[AudioEncoder]):
    """Class folders of clips, or a `Dataset` of (waveform, label), as `N×1×F×T` log-mel spectrograms.

    Args:
        path: Laid out as for `ImageDataModule`. Clips may differ in format, rate, depth, channels and length.
        sample_rate: By default the training clips' usual one, up to 16 kHz unless their sound lies higher.
            A `Dataset`'s waveforms are at this rate.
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
        sample_rate: Annotated[int, Ge(survey.LOWEST_RATE), Le(384_000)] | None = None,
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
        self._held: dict[int, Clip] | None = None  # the training clips

    def _read_source(self) -> tuple[Any, Index]:
        return remembered(
            _find_clips, given_splits(self.path, self.val_path, self.test_path), self.group, self._began_in
        )

    def _read_index(self) -> Index:
        return self._source[1]

    @cached_property
    def _heard(self) -> list[survey.Heard]:
        return [survey.listen(self._source[0][row], self.sample_rate) for row in self._surveyed]

    @property
    def _surveyed(self) -> list[int]:
        return spread(self.splits["train"], _SURVEYED_CLIPS)

    def _forget_splits(self) -> None:
        super()._forget_splits()
        vars(self).pop("_heard", None)

    def _fit_encoder(self) -> AudioEncoder:
        rate = self.sample_rate or survey.choose_rate(self._heard)
        usual = np.clip(np.quantile([round(clip.seconds * rate) for clip in self._heard], 0.95), rate / 10, 10 * rate)
        samples = round(self.duration * rate) if self.duration else int(usual)
        survey.note_losses(self._heard, samples / rate)
        plain = AudioEncoder(rate, samples, [0.0] * self.n_mels, 1.0, mends=True)
        sources, parts = [self._source[0][row] for row in self._surveyed], []
        step = max(1, _SAMPLES_AT_ONCE // samples)
        for start in range(0, len(sources), step):
            levels, frames = plain.spectrograms(*plain.pad(map(plain.read, sources[start : start + step])))
            parts.append(levels.mT[torch.arange(levels.shape[2]) < frames[:, None]])
        levels = torch.cat(parts)
        mean = levels.mean(dim=0)
        return replace(plain, mean=mean.tolist(), std=max(1e-3, float((levels - mean).std())))

    def _continued(self, stored: AudioEncoder) -> AudioEncoder:
        return replace(stored, samples=round(self.duration * stored.sample_rate)) if self.duration else stored

    def _streams(self, split: str) -> bool:
        seconds = np.mean([clip.seconds if clip.seconds <= LONG_SECONDS else 0 for clip in self._heard])
        return bool(self.encoder.sample_rate * seconds * 4 * len(self.index.targets) > self.cache_gb * 2**30)

    def _make_stages(self, split: str) -> Stages:
        encoder, clips = self.encoder, self._source[0]
        held = None
        if split == "clean" and "train" in self._stages:
            held = self._held
        elif not self._streams(split):
            held = remembered(_read_all, clips, self.splits[split], encoder.sample_rate, encoder.mends)
        if split == "train":
            self._held = held
        steps = self._transforms_by_stage("waveform", "spectrogram", "mix")
        pipeline = _Pipeline(encoder, clips, held, steps if split == "train" else {})
        return Stages(pipeline.load, pipeline.augment, Compose(steps["mix"] if split == "train" else []), on_cuda=True)


@dataclass
class _Pipeline:
    encoder: AudioEncoder
    clips: Any
    held: dict[int, Clip] | None
    steps: dict[str, list[Any]]  # empty in evaluation

    def load(self, rows: Rows) -> tuple[Tensor, np.ndarray]:
        waves, lengths = self.encoder.pad(map(self._clip, rows.tolist()), at_random=bool(self.steps))
        return waves, lengths.numpy()  # not a tensor, so that it stays on the host

    def _clip(self, row: int) -> Clip:
        return self.held[row] if self.held else self.encoder.read(self.clips[row])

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


def _find_clips(given: dict[str, Any], group: str | None, began_in: int) -> tuple[Any, Index]:
    if isinstance(given["train"], str | Path):
        return scan_class_folders(given, SUFFIXES, group, _stored_sound, began_in)
    clips, index = read_datasets(given, group)
    if began_in > 1:
        index.groups = group_copies(np.array([of_array(as_frames(clip)) for clip in clips], np.uint64), None)
    return clips, index


def _stored_sound(path: str) -> np.ndarray:
    frames = read_middle(path, LONG_SECONDS)[0]
    return frames[:, :1] if (frames == frames[:, :1]).all() else frames


def _read_all(clips: Any, rows: Rows, sample_rate: int, mends: bool) -> dict[int, Clip]:
    return {row: read_clip(clips[row], sample_rate, mends) for row in rows.tolist()}
