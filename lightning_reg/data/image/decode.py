"""From a file, or from whatever a `Dataset` gives, to an upright H×W×C array of uint8."""

import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from lightning_reg.core.errors import InputError

# HEIC is listed so that such photographs are reported, and read once a Pillow plugin for them is registered.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .jp2 .ppm .pgm .pbm .pnm .heic .heif".split()  # noqa: SIM905
)
MAX_PIXELS = 175_000_000

# Given an image's height and width, says by what factor it may be reduced.
Reduction = Callable[[int, int], float]


def read_image(path: str, channels: int, reduction: Reduction) -> np.ndarray:
    """Decode a file. A JPEG is decoded at a half, a quarter or an eighth of its size where that is allowed."""
    try:
        with Image.open(path) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            factor = reduction(width, height) if orientation in (5, 6, 7, 8) else reduction(height, width)
            if factor >= 2:
                image.draft(None, (math.ceil(width / factor), math.ceil(height / factor)))
            if orientation != 1:
                ImageOps.exif_transpose(image, in_place=True)
            return _from_pillow(image, channels)
    except Image.DecompressionBombError:
        raise InputError(f"{path!r} has more than {MAX_PIXELS:,} pixels, the limit for one image.") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = "it is damaged, or not an image that Pillow can open" if "identify" in str(error) else error
        raise InputError(f"Cannot read the image {path!r}: {cause}.") from None


def as_pixels(image: Any, channels: int | None = None) -> np.ndarray:
    """Convert a Pillow image, an H×W×C array or a C×H×W tensor, of uint8 or of floats from 0 to 1."""
    if isinstance(image, Image.Image):
        return _from_pillow(image, channels or (1 if image.mode in ("1", "L", "I;16") else 3))
    pixels = np.asarray(image.detach().cpu() if isinstance(image, Tensor) else image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif (
        pixels.ndim == 3 and pixels.shape[0] in (1, 3) and (isinstance(image, Tensor) or pixels.shape[2] not in (1, 3))
    ):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise InputError(f"An image has 1 or 3 channels, got an array of shape {pixels.shape}.")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind != "f" or not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
            raise InputError(
                f"Images are uint8, or floats from 0 to 1; got {pixels.dtype} from {pixels.min():.3g} to "
                f"{pixels.max():.3g}. Leave normalisation to the DataModule."
            )
        pixels = np.rint(pixels * 255).astype(np.uint8)
    if channels == 1 and pixels.shape[2] == 3:
        return cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)[..., None]
    return pixels.repeat(3, axis=2) if channels == 3 and pixels.shape[2] == 1 else pixels


def _from_pillow(image: Image.Image, channels: int) -> np.ndarray:
    if image.mode == "F":
        return as_pixels(np.asarray(image), channels)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scaling
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # the colours under transparent pixels are arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(*pixels.shape[:2], channels)
