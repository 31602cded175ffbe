"""Crops and flips."""

import cv2
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lightning_reg.augment.primitives.cpu.compiled import compiled
from lightning_reg.augment.primitives.cpu.memory import as_batch, empty, lines, pixels
from lightning_reg.augment.primitives.plans import Array, Windows


def crop(images: Tensor, windows: Windows, flips: Array) -> Tensor:
    source = pixels(images)
    out = empty((len(source), *windows.size, source.shape[3]), np.uint8)
    rows, columns = windows.rows, windows.columns
    _crop(lines(source), lines(out), windows.corners, flips, rows, columns, windows.margin, windows.fill)
    return as_batch(out)


@compiled
def _crop(
    images: Array,
    out: Array,
    corners: Array,
    flips: Array,
    rows: Array,
    columns: Array,
    margin: int,
    fill: tuple[int, ...],
) -> None:
    step = len(fill)
    width = out.shape[2] // step
    # One padded line at a time, from which the window is a plain copy.
    padded = np.empty(len(columns) * step, np.uint8)
    for i in range(len(images)):
        top, left = corners[i, 0], corners[i, 1]
        start, stop = max(left, margin), min(left + width, margin + images.shape[2] // step)
        window, inner = padded[left * step :], padded[start * step : stop * step]
        for y in range(out.shape[1]):
            row, target = rows[top + y], out[i, y]
            line = images[i, max(row, 0)]
            visible = line[(start - margin) * step :]
            for at in range(len(inner)):
                inner[at] = visible[at]
            x = left
            while x < left + width:
                if row >= 0 and start <= x < stop:
                    x = stop
                    continue
                for channel in range(step):
                    shows = row >= 0 and columns[x] >= 0
                    padded[x * step + channel] = line[columns[x] * step + channel] if shows else fill[channel]
                x += 1
            if flips[i]:
                for x in range(width):
                    for channel in range(step):
                        target[step * x + channel] = window[np.uint64(step * (width - 1 - x) + channel)]
            else:
                for at in range(len(target)):
                    target[at] = window[at]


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
