"""The edits of `Step`. Each changes a list of H×W×C images in place."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from torch import Tensor

from lightning_reg.augment.primitives.cpu.memory import as_batch, copy_of_pixels
from lightning_reg.augment.primitives.plans import LUMA, SMOOTHING, Array, Step

_SAMPLING = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}


def edit(images: Tensor, steps: Sequence[Step]) -> Tensor:
    out = copy_of_pixels(images)
    views = list(out)
    for name, rows, parameters, options in steps:
        _EDITS[name]([views[row] for row in rows], parameters, *options)
    return as_batch(out)


def _warp(images: list[Array], matrices: Sequence[Array], interpolation: str, fill: tuple[int, ...]) -> None:
    size, flags = images[0].shape[1::-1], _SAMPLING[interpolation] | cv2.WARP_INVERSE_MAP
    for image, matrix in zip(images, matrices, strict=True):
        cv2.warpAffine(image, matrix, size, image, flags, cv2.BORDER_CONSTANT, fill)


def _recolor(images: list[Array], matrices: Sequence[Array]) -> None:
    for image, matrix in zip(images, matrices, strict=True):
        cv2.transform(image, matrix, image)


def _lookup(images: list[Array], tables: Sequence[Array] | Array) -> None:
    for image, table in zip(images, tables, strict=True):
        cv2.LUT(image, table, image)


def _contrast(images: list[Array], factors: Sequence[float]) -> None:
    to_red, to_green, to_blue = LUMA if images[0].shape[2] == 3 else (1, 0, 0)
    for image, factor in zip(images, factors, strict=True):
        red, green, blue, _ = cv2.mean(image)
        grey = red * to_red + green * to_green + blue * to_blue
        cv2.addWeighted(image, factor, image, 0, grey * (1 - factor), image)


def _sharpness(images: list[Array], factors: Sequence[float]) -> None:
    if min(images[0].shape[:2]) < 3:  # the outermost pixels stay as they are
        return
    blurred = np.empty_like(images[0])
    blurred_inner = blurred[1:-1, 1:-1]
    for image, factor in zip(images, factors, strict=True):
        cv2.blur(image, (3, 3), blurred)
        inner, share = image[1:-1, 1:-1], (1 - factor) * SMOOTHING
        cv2.addWeighted(inner, 1 - share, blurred_inner, share, 0, inner)


def _hue(images: list[Array], shifts: Sequence[float]) -> None:
    # In floats: OpenCV's uint8 hue has too few steps, and moves strong colours by several levels.
    rgb, hsv = np.empty((2, *images[0].shape), np.float32)
    turn = np.eye(3, 4, dtype=np.float32)
    for image, shift in zip(images, shifts, strict=True):
        rgb[...] = image
        cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV, hsv)
        turn[0, 3] = shift % 1 * 360
        cv2.transform(hsv, turn, rgb)
        cv2.cvtColor(rgb, cv2.COLOR_HSV2RGB, hsv)
        cv2.convertScaleAbs(hsv, image)


def _autocontrast(images: list[Array], _: object) -> None:
    planes = list(np.empty((images[0].shape[2], *images[0].shape[:2]), np.uint8))
    stretch = np.zeros((len(planes), len(planes) + 1), np.float32)
    for image in images:
        for channel, plane in enumerate(cv2.split(image, planes)):
            lowest, highest = cv2.minMaxLoc(plane)[:2]
            gain, start = (255 / (highest - lowest), lowest) if highest > lowest else (1, 0)
            stretch[channel, channel], stretch[channel, -1] = gain, -gain * start
        cv2.transform(image, stretch, image)


def _equalize(images: list[Array], _: object) -> None:
    # Pillow's rule, which the published policies use. OpenCV's own equalizeHist follows another.
    channels = images[0].shape[2]
    counts = np.array(
        [cv2.calcHist([image], [c], None, [256], [0, 256]) for image in images for c in range(channels)],
        np.int32,
    ).reshape(-1, 256)
    below = counts.cumsum(axis=1, dtype=np.int32) - counts
    step = (below * (counts > 0)).max(axis=1, keepdims=True) // 255
    tables = np.minimum((below + step // 2) / np.maximum(step, 1), 255).astype(np.uint8)
    tables[step[:, 0] == 0] = np.arange(256)
    _lookup(images, tables.reshape(-1, 1, channels, 256).swapaxes(2, 3).copy())


_EDITS: dict[str, Callable[..., None]] = {
    "warp": _warp,
    "recolor": _recolor,
    "lookup": _lookup,
    "contrast": _contrast,
    "sharpness": _sharpness,
    "hue": _hue,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
}
