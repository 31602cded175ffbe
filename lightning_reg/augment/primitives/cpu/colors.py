"""The edits that leave pixels in their place. Each changes some rows of an N×H×(W·C) array."""

import cv2
import numpy as np
from numpy import float32, int32, uint8, uint16, uint32

from lightning_reg.augment.primitives.cpu.compiled import compiled
from lightning_reg.augment.primitives.plans import LUMA, SMOOTHING, Array

Channels = tuple[int, ...]


@compiled
def _level(value: float32) -> int32:
    return min(max(int32(value + float32(0.5)), int32(0)), int32(255))


@compiled
def brightness(images: Array, rows: Array, factors: Array, channels: Channels) -> None:
    for i in range(len(rows)):
        levels, factor = images[rows[i]].ravel(), float32(factors[i])
        for at in range(len(levels)):
            levels[at] = _level(float32(levels[at]) * factor)


@compiled
def contrast(images: Array, rows: Array, factors: Array, channels: Channels) -> None:
    step = len(channels)
    sums = np.empty(images.shape[2], uint32)
    for i in range(len(rows)):
        image, factor = images[rows[i]], float32(factors[i])
        sums[:] = 0
        for y in range(len(image)):
            for at in range(len(sums)):
                sums[at] += image[y, at]
        total = 0.0
        for at in range(len(sums)):
            total += sums[at] * (LUMA[at % 3] if step == 3 else 1.0)
        levels = image.ravel()
        offset = float32(total * step / len(levels) * (1 - factor))
        for at in range(len(levels)):
            levels[at] = _level(float32(levels[at]) * factor + offset)


@compiled
def saturation(images: Array, rows: Array, factors: Array, channels: Channels) -> None:
    for i in range(len(rows)):
        levels, factor = images[rows[i]].ravel(), float32(factors[i])
        for at in range(len(levels) // 3):
            red, green, blue = (float32(levels[3 * at]), float32(levels[3 * at + 1]), float32(levels[3 * at + 2]))
            grey = red * float32(LUMA[0]) + green * float32(LUMA[1]) + blue * float32(LUMA[2])
            offset = grey * (float32(1) - factor)
            levels[3 * at] = _level(red * factor + offset)
            levels[3 * at + 1] = _level(green * factor + offset)
            levels[3 * at + 2] = _level(blue * factor + offset)


@compiled
def sharpness(images: Array, rows: Array, factors: Array, channels: Channels) -> None:
    step, length = len(channels), images.shape[2]
    above, sums = np.empty(length, uint8), np.empty(length, uint16)
    for i in range(len(rows)):
        image, share = images[rows[i]], float32((1 - factors[i]) * SMOOTHING)
        for at in range(length):
            above[at] = image[0, at]
        for y in range(1, len(image) - 1):  # the outermost pixels stay as they are
            line, below = image[y], image[y + 1]
            for at in range(length):
                sums[at] = above[at] + line[at] + below[at]
                above[at] = line[at]
            for at in range(length - 2 * step):
                box = float32(uint16(sums[at] + sums[at + step] + sums[at + 2 * step]))
                level = float32(line[at + step])
                line[at + step] = _level(level + share * (box * float32(1 / 9) - level))


@compiled
def posterize(images: Array, rows: Array, masks: Array, channels: Channels) -> None:
    for i in range(len(rows)):
        levels, mask = images[rows[i]].ravel(), masks[i]
        for at in range(len(levels)):
            levels[at] &= mask


@compiled
def solarize(images: Array, rows: Array, thresholds: Array, channels: Channels) -> None:
    for i in range(len(rows)):
        levels, threshold = images[rows[i]].ravel(), thresholds[i]
        for at in range(len(levels)):
            levels[at] = ~levels[at] if levels[at] >= threshold else levels[at]


@compiled
def autocontrast(images: Array, rows: Array, _: Array, channels: Channels) -> None:
    step, length = len(channels), images.shape[2]
    lows, highs = np.empty(length, uint8), np.empty(length, uint8)
    gains, offsets = np.empty(length, float32), np.empty(length, float32)
    for row in rows:
        image = images[row]
        lows[:], highs[:] = 255, 0
        for y in range(len(image)):
            for at in range(length):
                lows[at], highs[at] = min(lows[at], image[y, at]), max(highs[at], image[y, at])
        for channel in channels:
            low, high = uint8(255), uint8(0)
            for at in range(channel, length, step):
                low, high = min(low, lows[at]), max(high, highs[at])
            gain, start = (255 / (high - low), float(low)) if high > low else (1.0, 0.0)
            for at in range(channel, length, step):
                gains[at], offsets[at] = gain, start
        for y in range(len(image)):
            for at in range(length):
                image[y, at] = _level((float32(image[y, at]) - offsets[at]) * gains[at])


@compiled
def equalize(images: Array, rows: Array, _: Array, channels: Channels) -> None:
    """Pillow's rule, which the published policies use."""
    step = len(channels)
    counts, tables = np.empty((2, step, 256), uint32), np.empty((step, 256), uint8)
    for row in rows:
        levels = images[row].ravel()
        area = len(levels) // step
        counts[:] = 0
        # Neighbours are often equal, and one counter would make each wait for the last.
        for at in range(area):
            for channel in range(step):
                counts[at & 1, channel, levels[step * at + channel]] += 1
        for channel in range(step):
            highest = 255
            while counts[0, channel, highest] + counts[1, channel, highest] == 0:
                highest -= 1
            width = (area - counts[0, channel, highest] - counts[1, channel, highest]) // 255
            below = width // 2
            for level in range(256):
                tables[channel, level] = min(int(below / width), 255) if width else level
                below += counts[0, channel, level] + counts[1, channel, level]
        for at in range(area):
            for channel in range(step):
                levels[step * at + channel] = tables[channel, levels[step * at + channel]]


def hue(images: Array, rows: Array, shifts: Array, channels: Channels) -> None:
    # In floats: OpenCV's uint8 hue has too few steps, and moves strong colours by several levels.
    first, second = np.empty((2, images.shape[1], images.shape[2] // 3, 3), float32)
    turn = np.eye(3, 4, dtype=float32)
    for row, shift in zip(rows, shifts, strict=True):
        image = images[row].reshape(first.shape)
        first[...] = image
        cv2.cvtColor(first, cv2.COLOR_RGB2HSV, second)
        turn[0, 3] = shift % 1 * 360
        cv2.transform(second, turn, first)
        cv2.cvtColor(first, cv2.COLOR_HSV2RGB, second)
        cv2.convertScaleAbs(second, image)
