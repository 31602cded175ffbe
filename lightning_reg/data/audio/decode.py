"""From a file, or from a waveform in memory, to mono samples at one rate."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from lightning_reg.core.errors import InputError

SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".m4a", ".aac"})
MAX_SECONDS = 3600
LONG_SECONDS = 60  # a longer clip stays on disk

_BLOCK = 2**18  # frames
_CANCELLING = 0.5  # of the power that the mean of unrelated channels has
_QUIETEST = 1e-5


@contextmanager
def opened(path: str) -> Iterator[soundfile.SoundFile]:
    try:
        file = soundfile.SoundFile(path)
    except soundfile.SoundFileError:
        raise InputError(f"Cannot read the clip {path!r}: it is damaged, or not WAV, FLAC, OGG, MP3 or AIFF.") from None
    with file:
        if not 0 < file.frames <= MAX_SECONDS * file.samplerate:
            raise InputError(f"The clip {path!r} is empty, or longer than the limit of {MAX_SECONDS} seconds.")
        try:
            yield file
        except soundfile.SoundFileError as error:
            raise InputError(f"Cannot read the clip {path!r}: {error}") from None


@dataclass
class LongClip:
    """A file of which only the stretch that is asked for is read."""

    path: str
    sample_rate: int
    length: int
    weights: np.ndarray  # of the channels, with the gain

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, stretch: slice) -> np.ndarray:
        start, stop, _ = stretch.indices(self.length)
        with opened(self.path) as file:
            # From a whole second, where the samples of both rates coincide, and with room for the resampler.
            first, last = max(0, start // self.sample_rate - 1), stop // self.sample_rate + 2
            file.seek(first * file.samplerate)
            wave = _read(file, (last - first) * file.samplerate) @ self.weights
            return _resampled(wave, file.samplerate, self.sample_rate)[start - first * self.sample_rate :][
                : stop - start
            ]


Clip = np.ndarray | LongClip


def read_clip(clip: Any, sample_rate: int, mends: bool = True) -> Clip:
    """Return a file in mono at `sample_rate`. A waveform, T or C×T, is taken to be at that rate already."""
    if isinstance(clip, str | Path):
        with opened(str(clip)) as file:
            if file.frames > LONG_SECONDS * file.samplerate:
                return _long_clip(file, str(clip), sample_rate, mends)
            frames, own_rate = _read(file), file.samplerate
    else:
        frames, own_rate = as_frames(clip), sample_rate
    if mends and len(frames) and (np.abs(frames.mean(axis=0)) > frames.std(axis=0)).any():
        frames = frames - frames.mean(axis=0)  # a sensor's offset would set the peak, and the sound be too faint
    wave = _resampled(frames @ _weights([frames], frames.shape[1], mends), own_rate, sample_rate)
    return wave / _peak([wave], clip)


def as_frames(waveform: Any) -> np.ndarray:
    """Return T×C."""
    waveform = np.atleast_2d(np.asarray(waveform, np.float32))
    return waveform.T if len(waveform) <= waveform.shape[1] else waveform


def read_middle(path: str, seconds: float) -> tuple[np.ndarray, int, float]:
    """Return T×C frames from the middle of a file as they are stored, their rate, and the file's duration."""
    with opened(path) as file:
        count = math.ceil(seconds * file.samplerate)
        file.seek(max(0, (file.frames - count) // 2))
        return _read(file, count), file.samplerate, file.frames / file.samplerate


def _read(file: soundfile.SoundFile, frames: int = -1) -> np.ndarray:
    return file.read(frames, dtype="float32", always_2d=True)


def _blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    file.seek(0)
    while len(block := _read(file, _BLOCK)):
        yield block


def _resampled(wave: np.ndarray, own_rate: int, rate: int) -> np.ndarray:
    return wave if own_rate == rate else soxr.resample(wave, own_rate, rate)


def _long_clip(file: soundfile.SoundFile, path: str, sample_rate: int, mends: bool) -> LongClip:
    weights = _weights(_blocks(file), file.channels, mends)
    waves: Iterable[np.ndarray] = (block @ weights for block in _blocks(file))
    if file.samplerate != sample_rate:
        waves = map(soxr.ResampleStream(file.samplerate, sample_rate, 1).resample_chunk, waves)
    gain = 1 / _peak(waves, path)
    return LongClip(path, sample_rate, round(file.tell() * sample_rate / file.samplerate), weights * gain)


def _weights(blocks: Iterable[np.ndarray], channels: int, mends: bool) -> np.ndarray:
    """Return each channel's share of the mix. Channels of opposite polarity would cancel, and are turned round."""
    weights = np.full(channels, 1 / channels, np.float32)
    if mends and channels > 1:
        products = sum((block.T @ block for block in blocks), np.zeros((channels, channels)))
        if products.sum() < _CANCELLING * products.trace():
            weights[products[products.diagonal().argmax()] < 0] *= -1
    return weights


def _peak(waves: Iterable[np.ndarray], clip: Any) -> float:
    """Loudness tells of the microphone more than of the sound, so each clip is scaled to a peak of 1."""
    peak = float(np.max([np.abs(wave).max(initial=0) for wave in waves]))
    if not math.isfinite(peak):
        raise InputError(f"The clip {str(clip)[:200]!r} holds samples that are not numbers.")
    return max(_QUIETEST, peak)
