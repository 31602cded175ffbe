"""Runs the steps of a policy, in place on one copy of the batch."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_reg.augment.primitives.cpu import colors, warps
from lightning_reg.augment.primitives.cpu.memory import as_batch, copy_of_pixels, lines
from lightning_reg.augment.primitives.plans import Step

_EDITS: dict[str, Callable[..., None]] = {
    "slide": warps.slide,
    "nearest": warps.nearest,
    "bilinear": warps.bilinear,
    "brightness": colors.brightness,
    "contrast": colors.contrast,
    "saturation": colors.saturation,
    "sharpness": colors.sharpness,
    "hue": colors.hue,
    "posterize": colors.posterize,
    "solarize": colors.solarize,
    "autocontrast": colors.autocontrast,
    "equalize": colors.equalize,
}


def edit(images: Tensor, steps: Sequence[Step]) -> Tensor:
    out = copy_of_pixels(images)
    flat, channels = lines(out), tuple(range(out.shape[3]))
    for name, rows, parameters, fill in steps:
        _EDITS[name](flat, rows, parameters, fill or channels)
    return as_batch(out)
