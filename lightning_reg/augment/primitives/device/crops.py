"""Crops and flips."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment.primitives.device.tensors import as_levels, channels_last, per_sample
from lightning_reg.augment.primitives.plans import Array, Windows
from lightning_reg.functional.devices import constant, upload


def crop(images: Tensor, windows: Windows, flips: Array) -> Tensor:
    rows = windows.rows[windows.corners[:, :1] + np.arange(windows.size[0])]
    columns = windows.columns[windows.corners[:, 1:] + np.arange(windows.size[1])]
    return _gather(images, rows, columns, flips, windows.fill)


def resized_crop(
    images: Tensor, boxes: Array, flips: Array, size: tuple[int, int], interpolation: str, antialias: bool
) -> Tensor:
    if interpolation == "nearest":
        # In OpenCV's arithmetic, so that the same pixel is chosen where the result is a whole number.
        reductions = 1 / (size / boxes[:, 2:])
        rows, columns = (
            boxes[:, axis, None] + (np.arange(size[axis]) * reductions[:, axis, None]).astype(np.int64)
            for axis in (0, 1)
        )
        return _gather(images, rows, columns, flips, (0,))
    bounds, mirrored = upload(images.device, boxes.astype(np.float32), flips)
    starts, lengths = bounds.split(2, dim=1)
    down, across = (
        _filter(starts[:, axis], lengths[:, axis], images.shape[2 + axis], size[axis], antialias) for axis in (0, 1)
    )
    across = torch.where(per_sample(mirrored, across), across.flip(1), across)
    kind = images.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
        resized = down[:, None] @ images.float() @ across.mT[:, None]
    return channels_last(as_levels(resized))


def _gather(images: Tensor, rows: Array, columns: Array, flips: Array, fill: tuple[int, ...]) -> Tensor:
    device = images.device
    y, x = upload(device, rows[:, :, None], np.where(flips[:, None], columns[:, ::-1], columns)[:, None, :])
    picked = images.permute(0, 2, 3, 1)[torch.arange(len(images), device=device)[:, None, None], y, x]
    filled = torch.where(((y < 0) | (x < 0))[..., None], constant(device, fill, torch.uint8), picked)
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
