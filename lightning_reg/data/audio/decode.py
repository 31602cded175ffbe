"""From a file, or from a waveform in memory, to mono samples at one rate."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from lightning_reg.core.errors import InputError

SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".m4a", ".aac"})
MAX_SECONDS = 3600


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


def sample_rate_of(path: str) -> int:
    with _open(path) as file:
        return file.samplerate
