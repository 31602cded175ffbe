"""Small tensor helpers of the torch primitives."""

import torch
from torch import Tensor


def per_sample(values: Tensor, batch: Tensor) -> Tensor:
    """Shape one value for each sample to broadcast over the batch."""
    return values.view(len(batch), *[1] * (batch.ndim - 1))


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def as_levels(values: Tensor) -> Tensor:
    return (values + 0.5).clamp_(0, 255).to(torch.uint8)


def inside(boxes: Tensor, space: torch.Size) -> Tensor:
    """The N×1×… mask of boxes that are given as N×D×2 starts and stops."""
    reached = torch.arange(max(space), device=boxes.device) >= boxes[..., None]
    between = reached[:, :, 0] ^ reached[:, :, 1]
    mask = between[:, :1, : space[0]]
    for axis, length in enumerate(space[1:], start=1):
        mask = mask[..., None] & between[:, axis, :length].view(len(boxes), *[1] * (axis + 1), length)
    return mask
