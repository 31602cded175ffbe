"""Looking at training images as they are stored, so that turning them into bytes erases nothing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.data.image.decode import (
    WHITE,
    Tones,
    deep_colours,
    has_deep_colours,
    is_deep_grey,
    opened,
    own_values,
)
from lightning_reg.data.notes import note

_PIXELS_KEPT = 4096  # of each image
_TAIL = 0.001
_BACKGROUNDS = (WHITE, 128, 0, 192, 64)
_VISIBLE = 25  # levels between a shape and its background
_NEARLY_OPAQUE, _FAINT = 250, 64


@dataclass
class Look:
    """What one image shows about its tones."""

    values: np.ndarray | None = None  # some pixels of a 16-bit or float image, and its extremes
    top: float = 1.0  # of the range that its type has
    colour: np.ndarray | None = None  # of the shapes in an image that is partly transparent
    fourth_band: str | None = None  # the file's name, if its transparency looks like data
    animation: str | None = None


def look_at_file(path: str) -> Look:
    with opened(path) as image:
        if isinstance(image, np.ndarray):
            return look_at(image)
        _refuse_further_bands(image, path)
        is_deep = has_deep_colours(image)
        look = look_at(deep_colours(path) if is_deep else image)
        if image.has_transparency_data:
            opacity = image.convert("RGBA").getchannel("A").getextrema()[1]
            look.fourth_band = path if opacity < (_NEARLY_OPAQUE if image.format == "TIFF" else _FAINT) else None  # type: ignore[operator]
        if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
            look.animation = path
        return look


def _refuse_further_bands(image: Any, path: str) -> None:
    if image.format != "TIFF":
        return
    bands, size = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1), image.size
    if bands > len(image.getbands()) or "X" in image.mode:
        raise InputError(f"{path!r} has {bands} bands, and a model takes one or three. Save those that matter.")
    if image.is_animated:
        image.seek(1)
        if image.size == size:  # a smaller page is a preview
            raise InputError(
                f"{path!r} is a stack of {image.n_frames} pages, and a model takes one. "
                "Save the page that matters, or three as the colours of one image."
            )
        image.seek(0)


def look_at(image: Any) -> Look:
    if isinstance(image, Image.Image) and not is_deep_grey(image):
        return Look(colour=_colour_of_shapes(image) if image.has_transparency_data else None)
    pixels = own_values(image)
    # Negative floats in a tensor come from a Normalize, which is refused when the image is read.
    if pixels.dtype == np.uint8 or (isinstance(image, Tensor) and pixels.dtype.kind == "f" and pixels.min() < -1e-3):
        return Look()
    flat = pixels.reshape(-1, pixels.shape[2])
    some = flat[np.random.default_rng(0).integers(len(flat), size=min(len(flat), _PIXELS_KEPT))]
    values = np.vstack([some, np.fmin.reduce(flat), np.fmax.reduce(flat)]).astype(np.float64)
    return Look(values, top=1.0 if pixels.dtype.kind == "f" else 65535.0)


def _colour_of_shapes(image: Image.Image) -> np.ndarray | None:
    pixels = np.asarray(image.convert("RGBA")).reshape(-1, 4)
    return np.average(pixels[:, :3], axis=0, weights=pixels[:, 3]) if np.ptp(pixels[:, 3]) else None


def _background(looks: list[Look]) -> int:
    """Return the first grey against which every shape shows, or else the one that hides the fewest."""
    colours = np.array([look.colour for look in looks if look.colour is not None]).reshape(-1, 3)
    return min(_BACKGROUNDS, key=lambda grey: (np.abs(colours - grey).max(axis=1) < _VISIBLE).sum())


def fit_tones(looks: Iterable[Look], channels: int) -> Tones:
    looks = list(looks)
    if len(banded := [look.fourth_band for look in looks if look.fourth_band]) > len(looks) / 2:
        raise InputError(
            f"{banded[0]!r} and most other images are nowhere opaque, so their last band is data and not "
            "transparency. A model takes one band or three. Save those that matter."
        )
    if animation := next((look.animation for look in looks if look.animation), None):
        note(f"Of animations, such as {animation!r}, all frames but the first are left out.")
    return Tones(channels, _ranges(looks), _background(looks))


def _ranges(looks: list[Look]) -> tuple[tuple[float, float], ...] | None:
    """Return None where the images fill the range of their type, as copies of 8-bit photographs do."""
    deep = [(look.values, look.top) for look in looks if look.values is not None]
    if not deep:
        return None
    bands = max(values.shape[1] for values, _ in deep)
    pooled = np.concatenate([np.broadcast_to(values, (len(values), bands)) for values, _ in deep])
    ranges = tuple(_range(band[np.isfinite(band)]) for band in pooled.T)
    span = min(high - low for low, high in ranges)
    fill_their_range = all(values.min() >= 0 and values.max() <= top <= 4 * span for values, top in deep)
    return None if fill_their_range else ranges


def _range(values: np.ndarray) -> tuple[float, float]:
    """Cover the usual values, and as much again on each side: a hot pixel or a mark for no data must not set it."""
    if not len(values):
        return 0.0, 1.0
    least, most = float(values.min()), float(values.max())
    inner = values[(least < values) & (values < most)]
    low, high = np.quantile(inner, [_TAIL, 1 - _TAIL]).tolist() if len(inner) else (least, least)
    if low == high:
        return least, most if most > least else least + 1
    return max(least, 2 * low - high), min(most, 2 * high - low)
