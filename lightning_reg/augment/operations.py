"""The named operations of the published policies, as parameters for the primitives' edits."""

from typing import Any, NamedTuple

import numpy as np

from lightning_reg.augment.base import Fill, per_channel
from lightning_reg.augment.primitives.plans import LUMA, Array

_LEVELS = np.arange(256)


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
    options: tuple[Any, ...] = ()


def operation(name: str, magnitudes: Array, canvas: Canvas) -> Operation | None:
    """Translate an operation, named and measured as in torchvision. None if it changes nothing."""
    colour = canvas.channels == 3
    identity = np.eye(canvas.channels, canvas.channels + 1)
    factors = 1 + magnitudes
    match name:
        case "ShearX" | "ShearY" | "TranslateX" | "TranslateY" | "Rotate":
            return _warp(name, magnitudes, canvas)
        case "Brightness":
            return Operation("recolor", factors[:, None, None] * identity)
        case "Color" if colour:
            return Operation("recolor", identity + magnitudes[:, None, None] * (identity - (*LUMA, 0)))
        case "Hue" if colour:
            return Operation("hue", magnitudes)
        case "Contrast" | "Sharpness":
            return Operation(name.lower(), factors)
        case "AutoContrast" | "Equalize":
            return Operation(name.lower(), magnitudes)
        case "Posterize":
            dropped = 8 - np.rint(magnitudes).astype(np.int64)[:, None]
            return _lookup(_LEVELS >> dropped << dropped)
        case "Solarize":
            return _lookup(np.where(255 * magnitudes[:, None] <= _LEVELS, 255 - _LEVELS, _LEVELS))
        case "Invert":
            return _lookup(np.tile(255 - _LEVELS, (len(magnitudes), 1)))
        case "Identity" | "Color" | "Hue":
            return None
    raise ValueError(f"Unknown operation {name!r}.")


def _lookup(tables: Array) -> Operation:
    return Operation("lookup", tables.astype(np.uint8))


def _warp(name: str, magnitudes: Array, canvas: Canvas) -> Operation:
    matrices = np.tile(np.eye(2, 3), (len(magnitudes), 1, 1))
    axis, interpolation = int(name.endswith("Y")), canvas.interpolation
    center = (0.0, 0.0)  # shears hold the top left corner still
    if name == "Rotate":
        cos, sin = np.cos(np.radians(magnitudes)), np.sin(np.radians(magnitudes))
        matrices[:, :, :2] = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
        center = canvas.center or (canvas.width / 2, canvas.height / 2)
    elif name.startswith("Shear"):
        matrices[:, axis, 1 - axis] = magnitudes
    else:
        matrices[:, axis, 2] = -np.trunc(magnitudes)
        interpolation = "nearest"  # whole pixels need none
    pivot = np.subtract(center, 0.5)  # pixel 0 has its middle at 0.5
    matrices[:, :, 2] += pivot - matrices[:, :, :2] @ pivot
    return Operation(
        "warp", matrices, (interpolation, per_channel("fill", canvas.fill or 0, canvas.channels))
    )
