"""Blends of samples, and the step from uint8 to floats."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy import float32, uint64
from torch import Tensor

from lightning_reg.augment.primitives import device
from lightning_reg.augment.primitives.cpu.compiled import compiled
from lightning_reg.augment.primitives.cpu.memory import as_batch, empty, pixels
from lightning_reg.augment.primitives.plans import Array, Mixing, Scaling

_UNMIXED = Mixing(0, None)
_UNSCALED = Scaling(np.ones(1), np.zeros(1))


def normalize(images: Tensor, scaling: Scaling, mixing: Mixing | None = None) -> Tensor:
    return as_batch(_mix_array(pixels(images), True, mixing or _UNMIXED, scaling))


def mix(batch: Tensor, mixing: Mixing) -> Tensor:
    """Dense float32 takes one pass. The torch implementation serves all other batches."""
    if batch.dtype == torch.float32 and 1 < batch.ndim <= 5 and batch.numel():
        channels_last = batch.ndim > 2 and batch.stride(1) == 1
        array = (batch.movedim(1, -1) if channels_last else batch).numpy()
        if array.flags.c_contiguous:
            mixed = torch.from_numpy(_mix_array(array, channels_last, mixing, _UNSCALED))
            return mixed.movedim(-1, 1) if channels_last else mixed
    return device.mix(batch, mixing)


def _mix_array(source: Array, channels_last: bool, mixing: Mixing, scaling: Scaling) -> Array:
    """Describe a dense batch as N × planes × depth × height × line, whatever its rank and layout."""
    count, (shift, weights, boxes) = len(source), mixing
    out = empty(source.shape, float32)
    planes, step = (1, source.shape[-1]) if channels_last else (source.shape[1], 1)
    *outer, width = (source.shape[1:-1] if channels_last else source.shape[2:]) or (1,)
    depth, height = (1, 1, *outer)[-2:]
    spans = np.zeros((count, 3, 2), np.int64)
    if boxes is not None:
        spans[:, :, 1] = 1
        spans[:, -boxes.shape[1] :] = boxes
    shape = (count, planes, depth, height, width * step)
    weights = np.zeros(count) if weights is None else weights
    _mix(source.reshape(shape), out.reshape(shape), shift, weights, spans, step, *scaling)
    return out


@compiled
def _mix(
    source: Array, out: Array, shift: int, weights: Array, spans: Array, step: int, gain: Array, offset: Array
) -> None:
    count, planes, depth, height, length = source.shape
    # The channels' values are repeated over a block that holds a line, whole pixels and whole vectors.
    block = (length // 192 + 2) * 192
    gains, offsets = np.empty(block, float32), np.empty(block, float32)
    for at in range(block):
        gains[at], offsets[at] = gain[at % len(gain)], offset[at % len(gain)]
    for i in range(count):
        own, other, target = source[i].ravel(), source[(i + shift) % count].ravel(), out[i].ravel()
        weight = float32(weights[i])
        for first in range(0, len(own), block):
            for at in range(min(block, len(own) - first)):
                place = uint64(first + at)
                value = float32(own[place])
                if weight:  # an unmixed sample need not read its partner
                    value += weight * (float32(other[place]) - value)
                target[place] = value * gains[at] + offsets[at]
        left, right = spans[i, 2, 0] * step, spans[i, 2, 1] * step
        for plane in range(planes):
            for z in range(spans[i, 0, 0], spans[i, 0, 1]):
                for y in range(spans[i, 1, 0], spans[i, 1, 1]):
                    first = ((plane * depth + z) * height + y) * length + left
                    for at in range(right - left):
                        place = uint64(first + at)
                        target[place] = float32(other[place]) * gains[at] + offsets[at]


def weighted_sum(batches: Sequence[Tensor], weights: Array) -> Tensor:
    sources = [pixels(batch) for batch in batches]
    out = empty(sources[0].shape, np.uint8)
    terms = np.empty((len(sources), *out.shape[1:]), float32)
    for target, shares, *images in zip(out, weights.astype(float32), *sources, strict=True):
        for term, image in zip(terms, images, strict=True):
            term[...] = image
        cv2.convertScaleAbs((shares @ terms.reshape(len(terms), -1)).reshape(target.shape), target)
    return as_batch(out)
