"""What every transform shares: its stage, its repr, and the checks of its input and arguments."""

import enum
import inspect
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Ge, Le
from pydantic import AllowInfNan, BeforeValidator
from torch import Tensor

from lightning_reg.core.arguments import PositiveCount
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength

# Lets torchvision's enums stand for their strings, without importing torchvision.
EnumAsValue = BeforeValidator(lambda value: value.value if isinstance(value, enum.Enum) else value)

Finite = Annotated[float, AllowInfNan(False)]
Level = Annotated[int, Ge(0), Le(255)]
Fill = Level | tuple[Level] | tuple[Level, Level, Level] | None
Size = PositiveCount | tuple[PositiveCount, ...]
Interpolation = Annotated[Literal["nearest", "bilinear"], EnumAsValue]


class Transform:
    """A transform of whole batches. `stage` tells a data pipeline where it belongs."""

    stage: ClassVar[Literal["crop", "pixels", "normalize", "mix", "waveform", "spectrogram", "text", "tokens", "rows"]]
    # The share of the batches in which a pipeline applies it. None for one that has to act on all.
    batch_share = Strength(1.0, high=1)

    def __repr__(self) -> str:
        # An argument that admits one value only, such as `inplace`, is not stored.
        names = [name for name in inspect.signature(type(self)).parameters if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def is_skipped(self) -> bool:
        """Draw whether a pipeline should leave it out for the batch at hand."""
        share = self.batch_share
        return share is not None and share < 1 and float(torch.rand((), device="cpu")) >= share

    def _check(self, images: Any, floats: bool = False) -> None:
        """Refuse anything but a batch of grey or colour images, in uint8 unless `floats` are allowed."""
        name = type(self).__name__
        if not isinstance(images, Tensor):
            raise TypeError(
                f"{name} takes a batch as one uint8 tensor of shape N×C×H×W, got {type(images).__name__}. "
                "For one image, call transform(image[None])[0] on a C×H×W tensor."
            )
        shape = tuple(images.shape)
        if len(shape) != 4:
            raise ValueError(
                f"{name} takes a batch of shape N×C×H×W, got {shape}. "
                "For one C×H×W image, call transform(image[None])[0]."
            )
        if shape[1] not in (1, 3) or 0 in shape[2:]:
            hint = " For N×H×W×C, pass images.permute(0, 3, 1, 2)." if shape[3] in (1, 3) else ""
            raise ValueError(f"{name} takes N×C×H×W with C = 1 or 3 and at least a pixel, got {shape}.{hint}")
        if images.dtype != torch.uint8 and not (floats and images.is_floating_point()):
            raise TypeError(
                f"{name} takes uint8 images with values from 0 to 255, got {images.dtype}. "
                "Keep the batch in uint8, and put Normalize after the other image transforms."
            )


def per_channel[T](name: str, value: T | tuple[T, ...], channels: int) -> tuple[T, ...]:
    """Return one value for each channel, given one for all or one for each."""
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, channels):
        raise ArgumentError(name, f"has {len(values)} values, but the images have {channels} channel(s).")
    return values * (channels // len(values))


def as_size(size: int | tuple[int, ...]) -> tuple[int, int]:
    if isinstance(size, tuple) and len(size) not in (1, 2):
        raise ArgumentError("size", f"should be one length or (height, width), got {size}.")
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def as_range(name: str, bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ArgumentError(name, f"should be (lowest, highest), got {bounds}.")
    return bounds
