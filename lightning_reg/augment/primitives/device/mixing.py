"""Blends of samples, and the step from uint8 to floats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_reg.augment.primitives.device.tensors import as_levels, channels_last, inside, per_sample
from lightning_reg.augment.primitives.plans import Array, Mixing, Scaling
from lightning_reg.functional.devices import constant, upload


def normalize(images: Tensor, scaling: Scaling, mixing: Mixing | None = None) -> Tensor:
    gain, offset = (constant(images.device, tuple(values)).view(-1, 1, 1) for values in scaling)
    scaled = channels_last(torch.addcmul(offset, images, gain))
    return scaled if mixing is None else mix(scaled, mixing)


def mix(batch: Tensor, mixing: Mixing) -> Tensor:
    shift, (weights, boxes) = mixing.shift, upload(batch.device, mixing.weights, mixing.boxes)
    # Unlike `roll`, this keeps the memory format.
    partners = torch.empty_like(batch)
    split = len(batch) - shift
    partners[:split], partners[split:] = batch[shift:], batch[:shift]
    if weights is None:
        out = batch.clone()
    elif batch.is_floating_point():
        out = torch.lerp(batch, partners, per_sample(weights, batch).to(batch.dtype))
    else:
        out = as_levels(torch.lerp(batch.float(), partners.float(), per_sample(weights, batch)))
    if boxes is not None:
        out.copy_(torch.where(inside(boxes, batch.shape[2:]), partners, out))
    return out


def weighted_sum(batches: Sequence[Tensor], weights: Array) -> Tensor:
    total = torch.zeros_like(batches[0], dtype=torch.float32, memory_format=torch.channels_last)
    for batch, shares in zip(batches, upload(total.device, *weights.T), strict=True):
        total.addcmul_(batch, per_sample(shares, batch))
    return as_levels(total)
