"""Noise and erasing."""

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives.bits import random_words
from lightning_reg.augment.primitives.device.tensors import channels_last, inside
from lightning_reg.augment.primitives.plans import Array, Noise
from lightning_reg.functional.devices import upload


def add_noise(images: Tensor, noise: Noise, clip: bool) -> Tensor:
    pixels, (table,) = images.permute(0, 2, 3, 1), upload(images.device, noise.table)
    levels = _picked(table, noise.seed, images.numel()).view(pixels.shape) + pixels
    return channels_last((levels.clamp_(0, 255) if clip else levels).to(torch.uint8).permute(0, 3, 1, 2))


def erase(images: Tensor, boxes: Array, value: tuple[float, ...] | Noise) -> Tensor:
    bounds = np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=2)
    bounds, values = upload(images.device, bounds, value.table if isinstance(value, Noise) else value)
    mask = inside(bounds, images.shape[2:])
    if isinstance(value, Noise):
        # The stream fills one box after the other. A spare pixel keeps it from being empty.
        count, channels, height, width = images.shape
        length = int(boxes[:, 2] @ boxes[:, 3]) + 1
        stream = _picked(values, value.seed, length * channels).view(length, channels)
        order = (mask.flatten().cumsum(dim=0) - 1).clamp_(min=0)
        values = stream[order].view(count, height, width, channels).permute(0, 3, 1, 2)
    else:
        values = values.view(-1, 1, 1)
    erased = torch.where(mask, values.to(images.dtype), images)
    return torch.empty_like(images).copy_(erased) if images.is_floating_point() else channels_last(erased)


def _picked(table: Tensor, seed: int, count: int) -> Tensor:
    return table.index_select(0, random_words(seed, 0, count, table.device).int() & 0xFFFF)
