"""Noise and erasing."""

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives.bits import random_words
from lightning_reg.augment.primitives.device.tensors import channels_last, inside, upload
from lightning_reg.augment.primitives.plans import Array, Noise


def add_noise(images: Tensor, noise: Noise, clip: bool) -> Tensor:
    pixels = images.permute(0, 2, 3, 1)
    levels = _values(noise, images.numel(), images.device).view(pixels.shape) + pixels
    return channels_last((levels.clamp_(0, 255) if clip else levels).to(torch.uint8).permute(0, 3, 1, 2))


def erase(images: Tensor, boxes: Array, value: tuple[float, ...] | Noise) -> Tensor:
    mask = inside(np.stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=2), images)
    if isinstance(value, Noise):
        # The stream fills one box after the other. A spare pixel keeps it from being empty.
        count, channels, height, width = images.shape
        length = int(boxes[:, 2] @ boxes[:, 3]) + 1
        stream = _values(value, length * channels, images.device).view(length, channels)
        order = (mask.flatten().cumsum(dim=0) - 1).clamp_(min=0)
        values = stream[order].view(count, height, width, channels).permute(0, 3, 1, 2)
    else:
        values = upload(value, images.device).view(-1, 1, 1)
    erased = torch.where(mask, values.to(images.dtype), images)
    return torch.empty_like(images).copy_(erased) if images.is_floating_point() else channels_last(erased)


def _values(noise: Noise, count: int, device: torch.device) -> Tensor:
    return upload(noise.table, device).index_select(0, random_words(noise.seed, 0, count, device).int() & 0xFFFF)
