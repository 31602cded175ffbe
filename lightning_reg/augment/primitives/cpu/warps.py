"""The edits that move pixels. Each changes some rows of an N×H×(W·C) array."""

import cv2
import numpy as np
from numpy import float32, int32, uint8, uint32

from lightning_reg.augment.primitives.cpu.compiled import compiled
from lightning_reg.augment.primitives.plans import Array


@compiled
def slide(images: Array, rows: Array, matrices: Array, fill: tuple[int, ...]) -> None:
    step = len(fill)
    height, length = images.shape[1:]
    original, background = np.empty((height, length), uint8), np.empty(length, uint8)
    for at in range(length):
        background[at] = fill[at % step]
    for i in range(len(rows)):
        image, matrix = images[rows[i]], matrices[i]
        _copy(image.ravel(), original.ravel())
        for y in range(height):
            _copy(background, image[y])
            source = int(np.floor(matrix[1, 1] * y + matrix[1, 2] + 0.5))
            shift = step * int(np.floor(matrix[0, 1] * y + matrix[0, 2] + 0.5))
            if 0 <= source < height and abs(shift) < length:
                _copy(original[source, max(shift, 0) : length + shift], image[y, max(-shift, 0) :])


@compiled
def _copy(source: Array, out: Array) -> None:
    for at in range(len(source)):
        out[at] = source[at]


@compiled
def nearest(images: Array, rows: Array, matrices: Array, fill: tuple[int, ...]) -> None:
    step = len(fill)
    height, width = images.shape[1], images.shape[2] // step
    area = height * width
    # With a word for each pixel, and the fill as one more, a line is a plain gather.
    words, sources, picked = np.empty(area + 1, uint32), np.empty(width, uint32), np.empty(width, uint32)
    words[area] = 0
    for channel in range(step):
        words[area] |= fill[channel] << 8 * channel
    for i in range(len(rows)):
        image, matrix = images[rows[i]], matrices[i]
        levels = image.ravel()
        for at in range(area):
            word = uint32(0)
            for channel in range(step):
                word = uint32(word | uint32(levels[step * at + channel]) << 8 * channel)
            words[at] = word
        dx, dy = float32(matrix[0, 0]), float32(matrix[1, 0])
        for y in range(height):
            x0 = float32(matrix[0, 1] * y + matrix[0, 2] + 0.5)
            y0 = float32(matrix[1, 1] * y + matrix[1, 2] + 0.5)
            for x in range(width):
                u, v = x0 + dx * float32(int32(x)), y0 + dy * float32(int32(x))
                inside = (u >= float32(0)) & (v >= float32(0)) & (u < float32(width)) & (v < float32(height))
                sources[x] = uint32(int32(v) * int32(width) + int32(u)) if inside else uint32(area)
            for x in range(width):
                picked[x] = words[sources[x]]
            line = image[y]
            for x in range(width):
                for channel in range(step):
                    line[step * x + channel] = picked[x] >> 8 * channel


def bilinear(images: Array, rows: Array, matrices: Array, fill: tuple[int, ...]) -> None:
    height, width = images.shape[1], images.shape[2] // len(fill)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for row, matrix in zip(rows, matrices, strict=True):
        image = images[row].reshape(height, width, -1)
        cv2.warpAffine(image, matrix, (width, height), image, flags, cv2.BORDER_CONSTANT, fill)
