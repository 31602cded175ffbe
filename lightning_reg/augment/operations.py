"""The named operations of the published policies, as parameters for the primitives' edits."""

from typing import NamedTuple

import numpy as np

from lightning_reg.augment.base import Fill, per_channel
from lightning_reg.augment.primitives.plans import Array

_NUDGE = 2e-4  # of a pixel: above the error of float32, below any step of a shear


class Canvas(NamedTuple):
    """The shape of the images, and how a warp samples them."""

    channels: int
    height: int
    width: int
    interpolation: str = "nearest"
    fill: Fill = None
    center: tuple[float, float] | None = None  # of a rotation, as (x, y) from the top left corner


class Operation(NamedTuple):
    """An edit, with one parameter for each of several magnitudes."""

    edit: str
    parameters: Array
    fill: tuple[int, ...] = ()


def operation(name: str, magnitudes: Array, canvas: Canvas) -> Operation | None:
    """Translate an operation, named and measured as in torchvision. None if it changes nothing."""
    colour = canvas.channels == 3
    match name:
        case "ShearX" | "ShearY" | "TranslateX" | "TranslateY" | "Rotate":
            return _warp(name, magnitudes, canvas)
        case "Brightness" | "Contrast" | "Sharpness":
            return Operation(name.lower(), 1 + magnitudes)
        case "Color":
            return Operation("saturation", 1 + magnitudes) if colour else None
        case "Hue":
            return Operation("hue", magnitudes) if colour else None
        case "AutoContrast" | "Equalize":
            return Operation(name.lower(), magnitudes)
        case "Posterize":
            return Operation("posterize", (256 - 2 ** (8 - np.rint(magnitudes))).astype(np.uint8))
        case "Solarize":
            # Rounded first, so that two thirds is level 170 whatever its last bit.
            return Operation("solarize", np.ceil((255 * magnitudes).round(2)).astype(np.uint8))
        case "Invert":
            return Operation("solarize", np.zeros(len(magnitudes), np.uint8))
        case "Identity":
            return None
    raise ValueError(f"Unknown operation {name!r}.")


def _warp(name: str, magnitudes: Array, canvas: Canvas) -> Operation:
    matrices = np.tile(np.eye(2, 3), (len(magnitudes), 1, 1))
    axis, edit = int(name.endswith("Y")), canvas.interpolation
    if name == "Rotate":
        cos, sin = np.cos(np.radians(magnitudes)), np.sin(np.radians(magnitudes))
        matrices[:, :, :2] = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
        # Pixel 0 has its middle at 0.5.
        pivot = np.subtract(canvas.center or (canvas.width / 2, canvas.height / 2), 0.5)
        matrices[:, :, 2] = pivot - matrices[:, :, :2] @ pivot
    elif name.startswith("Shear"):
        matrices[:, axis, 1 - axis] = magnitudes
        matrices[:, axis, 2] = magnitudes / 2  # the top left corner stays still
        if (name, edit) == ("ShearX", "nearest"):
            edit = "slide"
    else:
        matrices[:, axis, 2] = -np.trunc(magnitudes.round(6))
        edit = "slide"  # whole pixels need no interpolation
    # Whole lines can land halfway between two pixels. The nudge makes every device choose the same one.
    matrices[:, :, 2] += _NUDGE
    return Operation(edit, matrices, per_channel("fill", canvas.fill or 0, canvas.channels))
