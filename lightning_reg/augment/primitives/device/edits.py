"""The edits of `Step`. Each maps a uint8 batch and its parameters to a new batch.

They use no matrix product or convolution, which autocast and TF32 would run at lower precision.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_reg.augment.primitives.device.tensors import as_levels
from lightning_reg.augment.primitives.plans import LUMA, SMOOTHING, Step
from lightning_reg.functional.devices import constant, upload


def edit(images: Tensor, steps: Sequence[Step]) -> Tensor:
    out = images.clone(memory_format=torch.channels_last)
    draws = upload(out.device, *(array for step in steps for array in (step.rows, step.parameters)))
    for (name, _, _, fill), index, values in zip(steps, draws[::2], draws[1::2], strict=True):
        group = out.index_select(0, index)
        if name in _WARPS:
            edited = _warp(group, values, _WARPS[name], fill)
        else:
            edited = _COLORS[name](group, values.view(-1, 1, 1, 1))
        out.index_copy_(0, index, edited)
    return out


def _warp(images: Tensor, matrices: Tensor, interpolation: str, fill: tuple[int, ...]) -> Tensor:
    height, width = images.shape[2:]
    along_x, along_y, origin = matrices[:, None, None].unbind(dim=4)
    x = torch.arange(width, device=images.device)[:, None]
    y = torch.arange(height, device=images.device)[:, None, None]
    grid = (2 * (along_x * x + along_y * y + origin) + 1) / constant(images.device, (width, height)) - 1
    # grid_sample pads with zeros, so the fill is taken off and put back.
    background = constant(images.device, fill).view(-1, 1, 1)
    warped = F.grid_sample(images.float() - background, grid, interpolation, align_corners=False)
    return as_levels(warped + background)


def _grey(levels: Tensor) -> Tensor:
    # A grey image broadcasts over the three weights, which sum to 1.
    return (levels * constant(levels.device, LUMA).view(3, 1, 1)).sum(dim=1, keepdim=True)


def _contrast(images: Tensor, factors: Tensor) -> Tensor:
    levels = images.float()
    return as_levels(torch.lerp(_grey(levels.mean(dim=(2, 3), keepdim=True)), levels, factors))


def _saturation(images: Tensor, factors: Tensor) -> Tensor:
    levels = images.float()
    return as_levels(torch.lerp(_grey(levels), levels, factors))


def _sharpness(images: Tensor, factors: Tensor) -> Tensor:
    if min(images.shape[2:]) < 3:  # the outermost pixels stay as they are
        return images
    levels = images.float()
    levels[:, :, 1:-1, 1:-1].lerp_(F.avg_pool2d(levels, 3, stride=1), (1 - factors) * SMOOTHING)
    return as_levels(levels)


def _hue(images: Tensor, shifts: Tensor) -> Tensor:
    levels = images.float()
    lowest, highest = levels.aminmax(dim=1, keepdim=True)
    chroma = highest - lowest
    red, green, blue = (levels / chroma.clamp(min=1)).split(1, dim=1)
    is_red, is_green, _ = (levels == highest).split(1, dim=1)
    sixths = torch.where(is_red, green - blue, torch.where(is_green, blue - red + 2, red - green + 4))
    phases = constant(images.device, (5, 3, 1)).view(3, 1, 1)
    turned = (sixths + 6 * shifts + phases) % 6
    return as_levels(highest - chroma * torch.minimum(turned, 4 - turned).clamp_(0, 1))


def _autocontrast(images: Tensor, _: Tensor) -> Tensor:
    lowest, highest = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
    stretched = as_levels((images - lowest) * (255 / (highest - lowest).clamp_(min=1)))
    return torch.where(highest > lowest, stretched, images)


def _equalize(images: Tensor, _: Tensor) -> Tensor:
    levels = images.flatten(2).long()
    counts = levels.new_zeros(*images.shape[:2], 256)
    counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
    below = counts.cumsum(dim=2) - counts
    step = below.gather(2, levels.amax(dim=2, keepdim=True)) // 255
    tables = ((below + step // 2) // step.clamp(min=1)).clamp_(max=255)
    tables = torch.where(step > 0, tables, torch.arange(256, device=images.device))
    return tables.to(torch.uint8).gather(2, levels).view(images.shape)


_WARPS = {"slide": "nearest", "nearest": "nearest", "bilinear": "bilinear"}
_COLORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "brightness": lambda images, factors: as_levels(images * factors),
    "contrast": _contrast,
    "saturation": _saturation,
    "sharpness": _sharpness,
    "hue": _hue,
    "posterize": torch.bitwise_and,
    "solarize": lambda images, thresholds: torch.where(images >= thresholds, ~images, images),
    "autocontrast": _autocontrast,
    "equalize": _equalize,
}
