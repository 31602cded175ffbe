"""Crops and flips."""

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives.device.tensors import as_levels, channels_last, per_sample, upload
from lightning_reg.augment.primitives.plans import Array, Windows


def flip(images: Tensor, flips: Array) -> Tensor:
    return channels_last(torch.where(per_sample(flips, images), images.flip(3), images))


def crop(images: Tensor, windows: Windows, flips: Array) -> Tensor:
    # Only the indices are padded, with -1 where the fill shows.
    def indices(axis: int) -> Array:
        padding = windows.padding[2 * axis : 2 * axis + 2]
        counted = np.arange(1, images.shape[2 + axis] + 1)
        padded = np.pad(counted, padding, windows.mode) - 1
        return padded[windows.corners[:, axis, None] + np.arange(windows.size[axis])]

    return _gather(images, indices(0), indices(1), flips, windows.fill)


def resized_crop(
    images: Tensor, boxes: Array, flips: Array, size: tuple[int, int], interpolation: str, antialias: bool
) -> Tensor:
    if interpolation == "nearest":
        rows, columns = (
            boxes[:, axis, None] + np.arange(size[axis]) * boxes[:, 2 + axis, None] // size[axis]
            for axis in (0, 1)
        )
        return _gather(images, rows, columns, flips, (0,))
    starts, lengths = upload(boxes, images.device).float().split(2, dim=1)
    down, across = (
        _filter(starts[:, axis], lengths[:, axis], images.shape[2 + axis], size[axis], antialias)
        for axis in (0, 1)
    )
    with torch.autocast(images.device.type if images.is_cuda else "cpu", enabled=False):
        resized = down[:, None] @ images.float() @ across.mT[:, None]
    return flip(as_levels(resized), flips)


def _gather(images: Tensor, rows: Array, columns: Array, flips: Array, fill: tuple[int, ...]) -> Tensor:
    device = images.device
    y = upload(rows, device)[:, :, None]
    x = upload(np.where(flips[:, None], columns[:, ::-1], columns), device)[:, None, :]
    picked = images.permute(0, 2, 3, 1)[torch.arange(len(images), device=device)[:, None, None], y, x]
    filled = torch.where(((y < 0) | (x < 0))[..., None], upload(np.array(fill, np.uint8), device), picked)
    return channels_last(filled.permute(0, 3, 1, 2))


def _filter(starts: Tensor, lengths: Tensor, inputs: int, outputs: int, antialias: bool) -> Tensor:
    """N×outputs×inputs triangle weights along one axis. Boxes differ in size, their matrices do not."""
    starts, lengths = starts[:, None, None], lengths[:, None, None]
    reduction = lengths / outputs
    centres = (torch.arange(outputs, device=starts.device)[:, None] + 0.5) * reduction
    positions = torch.arange(inputs, device=starts.device) + 0.5 - starts
    distances = (positions - centres).abs() / (reduction.clamp(min=1) if antialias else 1)
    weights = (1 - distances).clamp_(min=0) * ((positions > 0) & (positions < lengths))
    return weights / weights.sum(dim=2, keepdim=True)
