"""Small tensor helpers of the torch primitives."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_reg.augment.primitives.plans import Array
from lightning_reg.functional.devices import to_device


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy host parameters to the device without waiting for it."""
    array = np.asarray(values)
    tensor = torch.from_numpy(array.astype(np.float32 if array.dtype == np.float64 else array.dtype, order="C"))
    return to_device(tensor, device)


def per_sample(values: ArrayLike, batch: Tensor) -> Tensor:
    """Upload one value for each sample, shaped to broadcast over the batch."""
    return upload(values, batch.device).view(len(batch), *[1] * (batch.ndim - 1))


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def as_levels(values: Tensor) -> Tensor:
    return (values + 0.5).clamp_(0, 255).to(torch.uint8)


def inside(boxes: Array, batch: Tensor) -> Tensor:
    """The N×1×… mask of boxes that are given as N×D×2 starts and stops."""
    bounds = upload(boxes, batch.device)
    mask = torch.ones(len(batch), 1, dtype=torch.bool, device=batch.device)
    for axis, length in enumerate(batch.shape[2:]):
        positions = torch.arange(length, device=batch.device)
        along = (positions >= bounds[:, axis, :1]) & (positions < bounds[:, axis, 1:])
        mask = mask[..., None] & along.view(len(batch), *[1] * (axis + 1), length)
    return mask
