"""Listening to training clips as they are stored, to choose a rate that keeps their sound and to name what is lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_reg.core.errors import InputError
from lightning_reg.data.audio.decode import as_frames, read_middle
from lightning_reg.data.notes import note

LOWEST_RATE = 1000
_USUAL_RATE = 16_000
_SECONDS_HEARD = 2
_SOME_CLIPS = 0.1
_MUCH_POWER = 0.5
_ONE_SOUND = 0.9  # of the power of all channels
_OFF_CENTRE = 0.25  # the quietest channel's power, as a share of the loudest's


@dataclass
class Heard:
    rate: int
    seconds: float
    high_share: float  # of its power, above what the usual rate keeps
    has_unlike_channels: bool


def listen(clip: Any, waveform_rate: int | None) -> Heard:
    if isinstance(clip, str | Path):
        frames, rate, seconds = read_middle(str(clip), _SECONDS_HEARD)
    else:
        frames, rate = as_frames(clip), waveform_rate or _USUAL_RATE
        seconds = len(frames) / rate
    frames = np.nan_to_num(frames.astype(np.float64), posinf=0, neginf=0)
    frames -= frames.mean(axis=0)
    high_share = 0.0
    if rate > _USUAL_RATE and frames.any():
        power = np.square(np.abs(np.fft.rfft(frames, axis=0))).sum(axis=1)
        high_share = power[np.fft.rfftfreq(len(frames), 1 / rate) > _USUAL_RATE / 2].sum() / power.sum()
    # If the channels are one sound, in whatever polarity and balance, one direction holds all the power.
    powers = np.linalg.eigvalsh(frames.T @ frames)
    levels = np.square(frames).sum(axis=0)
    is_unlike = powers[-1] < _ONE_SOUND * powers.sum() or levels.min() < _OFF_CENTRE * levels.max()
    return Heard(rate, seconds, float(high_share), bool(is_unlike))


def choose_rate(heard: Sequence[Heard]) -> int:
    """Return the clips' usual rate, up to 16 kHz unless their sound lies higher, as that of bats and insects does."""
    high = [clip.rate for clip in heard if clip.high_share > _MUCH_POWER]
    if len(high) >= _SOME_CLIPS * len(heard):
        return max(high)
    rate = int(np.median([clip.rate for clip in heard]))
    if rate < LOWEST_RATE:
        raise InputError(f"The clips have {rate} samples a second, too few for spectrograms with windows of 25 ms.")
    if rate > _USUAL_RATE:
        note(f"Sound above 8 kHz is left out, as most clips have little there. data.sample_rate={rate} keeps it.")
    return min(rate, _USUAL_RATE)


def note_losses(heard: Sequence[Heard], seconds: float) -> None:
    if (share := np.mean([clip.has_unlike_channels for clip in heard])) >= _SOME_CLIPS:
        note(f"The channels of {share:.0%} of the clips differ. They are mixed to one, so a sound's side is left out.")
    if (share := np.mean([clip.seconds > 1.1 * seconds for clip in heard])) >= _SOME_CLIPS:
        note(
            f"{share:.0%} of the clips are longer than data.duration, {seconds:.3g} s. Training takes that much at "
            "random; scoring and prediction take the middle, and the rest is left out."
        )
