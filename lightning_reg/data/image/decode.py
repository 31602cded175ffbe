"""From a file, or from whatever a `Dataset` gives, to an upright H×W×C array of uint8."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.data.notes import note

# HEIC is listed so that such photographs are reported, and read once a Pillow plugin for them is registered.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .jp2 .ppm .pgm .pbm .pnm .heic .heif".split()  # noqa: SIM905
)
MAX_PIXELS = 175_000_000
WHITE = 255

# Given an image's height and width, says by what factor it may be reduced.
Reduction = Callable[[int, int], float]


@dataclass(frozen=True)
class Tones:
    """How an image's values become bytes.

    Attributes:
        ranges: For each channel, the values of a 16-bit or float image that become 0 and 255. By default those of
            its type: 0 to 65,535, or 0 to 1.
        background: The grey that transparent pixels are laid on.
    """

    channels: int
    ranges: tuple[tuple[float, float], ...] | None = None
    background: int = WHITE


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path!r} has more than {MAX_PIXELS:,} pixels, the limit for one image.") from None
    except UnidentifiedImageError:
        raise InputError(
            f"Cannot read the image {path!r}: it is damaged, or not an image that Pillow can open, as are those with "
            "over three bands, or with several of floats."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the image {path!r}: {error}.") from None


def read_image(path: str, tones: Tones, reduction: Reduction) -> np.ndarray:
    """Decode a file. A JPEG is decoded at a half, a quarter or an eighth of its size where that is allowed."""
    with opened(path) as image:
        width, height = image.size
        is_deep = tones.ranges is not None and has_deep_colours(image)  # asked first: EXIF may load the pixels
        factor = reduction(*upright_size(image))
        if is_deep:
            return as_pixels(deep_colours(path), tones)
        if factor >= 2:
            image.draft(None, (math.ceil(width / factor), math.ceil(height / factor)))
        if _orientation(image) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        return as_pixels(image, tones)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the height and the width."""
    return image.size if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def read_values(path: str) -> np.ndarray:
    """Return all that a file holds, at its own depth, so that two files can be compared."""
    with opened(path) as image:
        if has_deep_colours(image):
            return deep_colours(path)
        if is_deep_grey(image):
            return own_values(image)
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def has_deep_colours(image: Image.Image) -> bool:
    """Whether a file has 16 bits in each of several bands, of which Pillow would keep the upper 8."""
    return len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")) and image.format in ("PNG", "TIFF")


def deep_colours(path: str) -> np.ndarray:
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if pixels is None:
        raise OSError("it is damaged")
    return pixels[..., ::-1]


def own_values(image: Any) -> np.ndarray:
    """Return a Pillow image, an H×W×C array or a C×H×W tensor as H×W×C, in its own type."""
    if isinstance(image, Image.Image) and not is_deep_grey(image):
        image = _as_bytes(image, Tones(1 if image.mode in ("1", "L") else 3))
    pixels = np.asarray(image.detach().cpu() if isinstance(image, Tensor) else image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif (
        pixels.ndim == 3 and pixels.shape[0] in (1, 3) and (isinstance(image, Tensor) or pixels.shape[2] not in (1, 3))
    ):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or pixels.dtype.kind not in "uif":
        raise InputError(f"An image has 1 or 3 channels of numbers, got {pixels.dtype} of shape {pixels.shape}.")
    return pixels


def as_pixels(image: Any, tones: Tones) -> np.ndarray:
    if isinstance(image, Image.Image) and not is_deep_grey(image):
        return _as_bytes(image, tones)
    pixels = own_values(image)
    if pixels.dtype != np.uint8:
        deep = pixels
        pixels = _fitted(deep, tones) if tones.ranges else _in_own_range(deep, isinstance(image, Image.Image))
        if pixels.min() == pixels.max() and deep.min() < deep.max():
            note("Some 16-bit or float images become one grey level: their values are unlike the training images'.")
    if tones.channels == 1 and pixels.shape[2] == 3:
        return cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)[..., None]
    return pixels.repeat(3, axis=2) if tones.channels == 3 and pixels.shape[2] == 1 else pixels


def _fitted(pixels: np.ndarray, tones: Tones) -> np.ndarray:
    low, high = np.array(tones.ranges).T
    levels = (pixels - low) * (255 / (high - low))
    return np.rint(np.nan_to_num(levels, copy=False).clip(0, 255, out=levels), out=levels).astype(np.uint8)


def _in_own_range(pixels: np.ndarray, is_from_pillow: bool) -> np.ndarray:
    if pixels.dtype == np.uint16 or (is_from_pillow and pixels.dtype.kind != "f"):
        return (pixels.clip(0, 65535) >> 8).astype(np.uint8)
    if pixels.dtype.kind != "f" or not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
        raise InputError(
            f"Images are uint8, or floats from 0 to 1; got {pixels.dtype} from {pixels.min():.3g} to "
            f"{pixels.max():.3g}. Leave normalisation to the DataModule."
        )
    return np.rint(pixels * 255).astype(np.uint8)


def _as_bytes(image: Image.Image, tones: Tones) -> np.ndarray:
    if image.has_transparency_data:  # the colours under transparent pixels are arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, (tones.background,) * 3), image.convert("RGBA"))
    mode = "L" if tones.channels == 1 else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(*pixels.shape[:2], tones.channels)
