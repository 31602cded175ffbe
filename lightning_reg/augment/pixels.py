"""Transforms with continuous parameters: rotation, colour, noise and erasing."""

import functools
from typing import Annotated, Literal

import numpy as np
import torch
from annotated_types import Ge, Le
from torch import Tensor

from lightning_reg.augment import draws, primitives
from lightning_reg.augment.base import Fill, Finite, Interpolation, Transform, as_range, per_channel
from lightning_reg.augment.operations import Canvas, operation
from lightning_reg.augment.primitives.plans import Array, Noise, Step
from lightning_reg.core.arguments import NonNegative, Positive, Probability, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength

Jitter = NonNegative | tuple[NonNegative, NonNegative] | None
HueShift = Annotated[float, Ge(-0.5), Le(0.5)]


def _steps(name: str, rows: Array, magnitudes: Array, canvas: Canvas) -> list[Step]:
    found = operation(name, magnitudes, canvas) if len(rows) else None
    return [] if found is None else [Step(found.edit, rows, found.parameters, found.fill)]


class RandomRotation(Transform):
    """Turn each image anticlockwise by an angle from `degrees`, about `center` (x, y) or its middle."""

    stage = "pixels"

    @checked
    def __init__(
        self,
        degrees: NonNegative | tuple[Finite, Finite],
        interpolation: Interpolation = "nearest",
        expand: Literal[False] = False,
        center: tuple[Finite, Finite] | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees = as_range("degrees", degrees if isinstance(degrees, tuple) else (-degrees, degrees))
        self.interpolation = interpolation
        self.center = center
        self.fill = fill

    def __call__(self, images: Tensor) -> Tensor:
        self._check(images)
        count, channels, height, width = images.shape
        canvas = Canvas(channels, height, width, self.interpolation, self.fill, self.center)
        angles = draws.generator().uniform(*self.degrees, count)
        return primitives.for_batch(images).edit(images, _steps("Rotate", np.arange(count), angles, canvas))


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue, in an order drawn for each image.

    Each is a range, or a number that reaches that far to both sides of no change.
    """

    stage = "pixels"

    @checked
    def __init__(
        self,
        brightness: Jitter = None,
        contrast: Jitter = None,
        saturation: Jitter = None,
        hue: Annotated[HueShift, Ge(0)] | tuple[HueShift, HueShift] | None = None,
    ) -> None:
        self.brightness = self._range("brightness", brightness, neutral=1, lowest=0)
        self.contrast = self._range("contrast", contrast, neutral=1, lowest=0)
        self.saturation = self._range("saturation", saturation, neutral=1, lowest=0)
        self.hue = self._range("hue", hue, neutral=0, lowest=-0.5)

    @staticmethod
    def _range(name: str, value: Jitter, neutral: float, lowest: float) -> tuple[float, float] | None:
        if isinstance(value, tuple):
            return as_range(name, value)
        return (max(neutral - value, lowest), neutral + value) if value else None

    def __call__(self, images: Tensor) -> Tensor:
        self._check(images)
        count, channels, height, width = images.shape
        canvas, rng = Canvas(channels, height, width), draws.generator()
        ranges = {"Brightness": self.brightness, "Contrast": self.contrast, "Color": self.saturation}
        magnitudes = {name: rng.uniform(*bounds, count) - 1 for name, bounds in ranges.items() if bounds}
        if self.hue:
            magnitudes["Hue"] = rng.uniform(*self.hue, count)
        steps = []
        for chosen in rng.random((len(magnitudes), count)).argsort(axis=0):
            for index, (name, values) in enumerate(magnitudes.items()):
                rows = np.flatnonzero(chosen == index)
                steps += _steps(name, rows, values[rows], canvas)
        return primitives.for_batch(images).edit(images, steps)


@functools.cache
def _normal_quantiles() -> Array:
    return torch.special.ndtri((torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16).numpy()


@functools.lru_cache(maxsize=8)
def _normal_levels(mean: float, sigma: float) -> Array:
    # The bound leaves room in int16 for the pixel.
    return np.rint(255 * (mean + sigma * _normal_quantiles())).clip(-32000, 32000).astype(np.int16)


@functools.cache
def _erasing_table(floats: bool) -> Array:
    return _normal_quantiles().astype(np.float32) if floats else np.arange(2**16).astype(np.uint8)


class GaussianNoise(Transform):
    """Add normal noise to every value. `mean` and `sigma` are on the 0–1 scale.

    Without `clip`, levels wrap around, as they do in torchvision.
    """

    stage = "pixels"
    sigma = Strength(scales=False)

    @checked
    def __init__(self, mean: Finite = 0.0, sigma: NonNegative = 0.1, clip: bool = True) -> None:
        self.mean = mean
        self.sigma = sigma
        self.clip = clip

    def __call__(self, images: Tensor) -> Tensor:
        self._check(images)
        noise = Noise(draws.seed(), _normal_levels(self.mean, self.sigma))
        return primitives.for_batch(images).add_noise(images, noise, self.clip)


class RandomErasing(Transform):
    """With probability `p`, overwrite a box that covers a share `scale` of the image and has a height over
    width in `ratio` (Zhong et al., 2020).

    It takes floats too. `value="random"` is standard normal noise in floats, and uniform levels in uint8.
    """

    stage = "pixels"
    p = Strength(high=1, scales=False)

    @checked
    def __init__(
        self,
        p: Probability = 0.5,
        scale: tuple[Probability, Probability] = (0.02, 0.33),
        ratio: tuple[Positive, Positive] = (0.3, 3.3),
        value: Finite | tuple[Finite] | tuple[Finite, Finite, Finite] | Literal["random"] = 0.0,
        inplace: Literal[False] = False,
    ) -> None:
        self.p = p
        self.scale = as_range("scale", scale)
        self.ratio = as_range("ratio", ratio)
        self.value = value

    def __call__(self, images: Tensor) -> Tensor:
        self._check(images, floats=True)
        rng, sizes = draws.generator(), np.full((len(images), 2), images.shape[2:])
        boxes, _ = draws.boxes(rng, sizes, self.scale, (1 / self.ratio[1], 1 / self.ratio[0]), margin=1)
        boxes *= rng.random((len(images), 1)) < self.p
        return primitives.for_batch(images).erase(images, boxes, self._value(images))

    def _value(self, images: Tensor) -> tuple[float, ...] | Noise:
        if isinstance(self.value, str):
            return Noise(draws.seed(), _erasing_table(images.is_floating_point()))
        values = per_channel("value", self.value, images.shape[1])
        if not images.is_floating_point() and not all(value in range(256) for value in values):
            raise ArgumentError("value", f"should be whole levels from 0 to 255 in uint8, got {self.value}.")
        return values
