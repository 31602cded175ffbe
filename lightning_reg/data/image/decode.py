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

from lightning_reg.core.errors import InputError, first_line
from lightning_reg.data.notes import note

# HEIC is listed so that such photographs are reported, and read once a Pillow plugin for them is registered.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .jp2 .ppm .pgm .pbm .pnm .heic .heif".split()  # noqa: SIM905
)
MAX_PIXELS = 175_000_000
WHITE = 255
_ODD_GREY = 97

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
def opened(path: str) -> Iterator[Image.Image | np.ndarray]:
    """Open a file with Pillow. A TIFF of doubles or of float colours, which Pillow lacks, comes as H×W×C."""
    try:
        image = _open(path)
        if isinstance(image, np.ndarray):
            yield image
            return
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path!r} has more than {MAX_PIXELS:,} pixels, the limit for one image.") from None
    except (OSError, SyntaxError, ValueError, cv2.error) as error:
        cause = "it is damaged, or not an image that Pillow can open" if "identify" in str(error) else first_line(error)
        raise InputError(f"Cannot read the image {path!r}: {cause}.") from None


def _open(path: str) -> Image.Image | np.ndarray:
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        if not path.lower().endswith((".tif", ".tiff")):
            raise
    return deep_colours(path, cv2.IMREAD_UNCHANGED)


def read_image(path: str, tones: Tones, reduction: Reduction) -> np.ndarray:
    """Decode a file. A JPEG is decoded at a half, a quarter or an eighth of its size where that is allowed."""
    with opened(path) as image:
        is_deep = tones.ranges is not None and has_deep_colours(image)  # asked first: EXIF may load the pixels
        factor = reduction(*upright_size(image))
        if isinstance(image, np.ndarray) or is_deep:
            return as_pixels(deep_colours(path) if is_deep else image, tones)
        if factor >= 2:
            image.draft(None, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        return as_pixels(_upright(image), tones)


def _upright(image: Image.Image) -> Image.Image:
    if _orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(image: Image.Image | np.ndarray) -> tuple[int, int]:
    """Return the height and the width."""
    if isinstance(image, np.ndarray):
        return image.shape[0], image.shape[1]
    return image.size if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def read_values(path: str) -> np.ndarray:
    """Return all that a file shows, at its own depth, so that two files can be compared."""
    with opened(path) as image:
        if has_deep_colours(image):
            return deep_colours(path)
        if isinstance(image, np.ndarray):
            return own_values(image)
        image = _upright(image)
        if is_deep_grey(image):
            return own_values(image)
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        return pixels if (pixels[..., 3:] < 255).any() else pixels[..., :3]


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def has_deep_colours(image: Any) -> bool:
    """Whether a file may have 16 bits in each of several bands, of which Pillow would keep the upper 8."""
    if isinstance(image, np.ndarray) or len(image.getbands()) == 1 or not image.tile:
        return False
    layout = image.tile[0].args
    if image.format == "PPM":
        return isinstance(layout, tuple) and layout[-1] > 255  # its largest value
    return image.format == "JPEG2000" or (image.format in ("PNG", "TIFF") and ";16" in str(layout))


def deep_colours(path: str, flags: int = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR) -> np.ndarray:
    content = np.fromfile(path, np.uint8)
    pixels = cv2.imdecode(content, flags) if len(content) else None
    if pixels is None or pixels.shape[2:] not in ((), (3,)):
        raise OSError("it is damaged, or has other than one band or three")
    return np.atleast_3d(pixels)[..., ::-1]


def own_values(image: Any) -> np.ndarray:
    """Return a Pillow image, an H×W×C array or a C×H×W tensor as H×W×C, in its own type."""
    if isinstance(image, Image.Image) and not is_deep_grey(image):
        # Transparency is kept apart by laying it on a grey that shapes seldom have.
        image = _as_bytes(image, Tones(1 if image.mode in ("1", "L") else 3, background=_ODD_GREY))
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
        shapes = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, (tones.background,) * 3), shapes)
        if image.getcolors(1) and not shapes.getchannel("A").getcolors(1):
            note("Some images vanish, as they have just the colour that transparent pixels are given.")
    mode = "L" if tones.channels == 1 else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(*pixels.shape[:2], tones.channels)
