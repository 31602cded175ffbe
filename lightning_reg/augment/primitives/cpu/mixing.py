"""Blends of samples, and the step from uint8 to floats."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives import device
from lightning_reg.augment.primitives.cpu.memory import as_batch, empty, empty_like, pixels, raw
from lightning_reg.augment.primitives.plans import Array, Mixing, Scaling

_CACHE_BYTES = 2**18


def normalize(images: Tensor, scaling: Scaling, mixing: Mixing | None = None) -> Tensor:
    source = pixels(images)
    count, height, width, channels = source.shape
    out = empty(source.shape, np.float32)
    matrix = np.column_stack([np.diag(scaling.gain), scaling.offset])
    # Scaling commutes with mixing. So the levels are mixed into a few images that stay in the cache,
    # and the large output is written once.
    chunk = max(1, _CACHE_BYTES // (4 * height * width * channels))
    levels = np.empty((min(chunk, count), height, width, channels), np.float32)
    for start in range(0, count, chunk):
        part = levels[: count - start]
        if mixing is None or mixing.weights is None:
            part[...] = source[start : start + chunk]
        else:
            weights = mixing.weights[start : start + chunk].tolist()
            for row, (target, weight) in enumerate(zip(part, weights, strict=True), start):
                partner = source[(row + mixing.shift) % count]
                cv2.addWeighted(source[row], 1 - weight, partner, weight, 0, target, cv2.CV_32F)
        if mixing is not None and mixing.boxes is not None:
            boxes = mixing.boxes[start : start + chunk]
            _paste(source.transpose(0, 3, 1, 2), part.transpose(0, 3, 1, 2), boxes, start + mixing.shift)
        tall = (-1, width, channels)
        cv2.transform(part.reshape(tall), matrix, out[start : start + chunk].reshape(tall))
    return as_batch(out)


def mix(batch: Tensor, mixing: Mixing) -> Tensor:
    shift, weights, boxes = mixing
    if weights is None:
        out = empty_like(batch).copy_(batch)
    elif batch.is_floating_point():
        out = empty_like(batch)
        shares = torch.from_numpy(weights.reshape(-1, *[1] * (batch.ndim - 1))).to(batch.dtype)
        # Two slices stand for the rolled batch, which is never made.
        split = len(batch) - shift
        torch.lerp(batch[:split], batch[shift:], shares[:split], out=out[:split])
        torch.lerp(batch[split:], batch[:shift], shares[split:], out=out[split:])
    else:
        out = device.mix(batch, Mixing(shift, weights))
    if boxes is not None:
        _paste(raw(batch), raw(out), boxes, shift)
    return out


def _paste(source: Array, out: Array, boxes: Array, shift: int) -> None:
    for row, spans in enumerate(boxes.tolist()):
        if spans[0][0] < spans[0][1]:
            box = [slice(*span) for span in spans]
            out[row, :, *box] = source[(row + shift) % len(source), :, *box]


def weighted_sum(batches: Sequence[Tensor], weights: Array) -> Tensor:
    sources = [pixels(batch) for batch in batches]
    out = empty(sources[0].shape, np.uint8)
    terms = np.empty((len(sources), *out.shape[1:]), np.float32)
    for target, shares, *images in zip(out, weights.astype(np.float32), *sources, strict=True):
        for term, image in zip(terms, images, strict=True):
            term[...] = image
        cv2.convertScaleAbs((shares @ terms.reshape(len(terms), -1)).reshape(target.shape), target)
    return as_batch(out)
