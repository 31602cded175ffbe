"""Crops and flips."""

import cv2
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lightning_reg.augment.primitives.cpu.memory import as_batch, empty, pixels
from lightning_reg.augment.primitives.plans import Array, Windows

_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}


def flip(images: Tensor, flips: Array) -> Tensor:
    source = pixels(images)
    out = empty(source.shape, np.uint8)
    for image, target, flipped in zip(source, out, flips.tolist(), strict=True):
        _copy(image, target, flipped)
    return as_batch(out)


def crop(images: Tensor, windows: Windows, flips: Array) -> Tensor:
    source = pixels(images)
    count, rows, columns, channels = source.shape
    (height, width), (above, below, before, after) = windows.size, windows.padding
    out = empty((count, height, width, channels), np.uint8)
    canvas = np.empty((above + rows + below, before + columns + after, channels), np.uint8)
    border, padded = _BORDERS[windows.mode], any(windows.padding)
    for image, target, (top, left), flipped in zip(
        source, out, windows.corners.tolist(), flips.tolist(), strict=True
    ):
        if padded:
            cv2.copyMakeBorder(image, above, below, before, after, border, canvas, windows.fill)
        _copy((canvas if padded else image)[top : top + height, left : left + width], target, flipped)
    return as_batch(out)


def resized_crop(
    images: Tensor, boxes: Array, flips: Array, size: tuple[int, int], interpolation: str, antialias: bool
) -> Tensor:
    source = pixels(images)
    out = empty((len(source), *size, source.shape[3]), np.uint8)
    for image, target, (top, left, height, width), flipped in zip(
        source, out, boxes.tolist(), flips.tolist(), strict=True
    ):
        resize_into(image[top : top + height, left : left + width], target, interpolation, antialias)
        if flipped:
            cv2.flip(target, 1, target)
    return as_batch(out)


def resize_into(image: Array, out: Array, interpolation: str = "bilinear", antialias: bool = True) -> None:
    """Resize one H×W×C uint8 image, which may be a cropped view, into the contiguous array `out`.

    Antialiasing widens the bilinear filter by the reduction, as Pillow and torchvision do.
    """
    height, width = out.shape[:2]
    if interpolation == "nearest":
        cv2.resize(image, (width, height), out, 0, 0, cv2.INTER_NEAREST)
    elif not antialias or (image.shape[0] <= height and image.shape[1] <= width):
        cv2.resize(image, (width, height), out, 0, 0, cv2.INTER_LINEAR)
    else:
        # torch's uint8 kernel is faster than OpenCV's area filter. It wants dense, writable memory.
        dense = as_batch(np.array(image[None], order="C"))
        resized = F.interpolate(dense, (height, width), mode="bilinear", antialias=True)
        out[...] = resized.numpy()[0].transpose(1, 2, 0)


def _copy(image: Array, out: Array, flipped: bool) -> None:
    if flipped:
        cv2.flip(image, 1, out)
    else:
        out[...] = image
