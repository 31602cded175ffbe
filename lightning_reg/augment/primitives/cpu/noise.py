"""Noise and erasing."""

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives.bits import random_words
from lightning_reg.augment.primitives.cpu.memory import as_batch, copy_of_pixels, empty, empty_like, pixels, raw
from lightning_reg.augment.primitives.plans import Array, Noise

_CHUNK = 2**17  # values whose intermediate results stay in the cache


def add_noise(images: Tensor, noise: Noise, clip: bool) -> Tensor:
    source = pixels(images)
    out = empty(source.shape, np.uint8)
    flat, flat_out = source.reshape(-1), out.reshape(-1)
    for start in range(0, source.size, _CHUNK):
        stop = min(start + _CHUNK, source.size)
        levels = _values(noise, start, stop)
        levels += flat[start:stop]
        flat_out[start:stop] = levels.clip(0, 255, out=levels) if clip else levels
    return as_batch(out)


def erase(images: Tensor, boxes: Array, value: tuple[float, ...] | Noise) -> Tensor:
    out = empty_like(images).copy_(images) if images.is_floating_point() else as_batch(copy_of_pixels(images))
    channels = images.shape[1]
    if isinstance(value, Noise):
        values = torch.from_numpy(_values(value, 0, channels * int(boxes[:, 2] @ boxes[:, 3])))
    else:
        # A whole row of the value lets NumPy copy runs, not single pixels.
        values = torch.from_numpy(np.full((images.shape[3], channels), value))
    targets, stream = raw(out).transpose(0, 2, 3, 1), raw(values.to(out.dtype)).reshape(-1, channels)
    rows = boxes[:, 2].nonzero()[0]
    for row, (top, left, height, width) in zip(rows.tolist(), boxes[rows].tolist(), strict=True):
        if isinstance(value, Noise):
            patch, stream = (stream[: height * width].reshape(height, width, channels), stream[height * width :])
        else:
            patch = stream[:width]
        targets[row, top : top + height, left : left + width] = patch
    return out


def _values(noise: Noise, start: int, stop: int) -> Array:
    return noise.table.take(random_words(noise.seed, start, stop, "cpu").numpy().view(np.uint16), mode="clip")
