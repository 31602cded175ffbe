"""Crops and flips. A crop can take the flip that follows it into the same pass."""

import functools
from abc import ABC, abstractmethod
from typing import Annotated, Literal

import numpy as np
from torch import Tensor

from lightning_reg.augment import draws, primitives
from lightning_reg.augment.base import Fill, Interpolation, Size, Transform, as_range, as_size, per_channel
from lightning_reg.augment.primitives.plans import Array, Windows
from lightning_reg.core.arguments import FEW, Count, Positive, Probability, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


@functools.lru_cache(maxsize=64)
def _padded(length: int, before: int = 0, after: int = 0, mode: PaddingMode = "constant") -> Array:
    """The index that each place of a padded axis shows, or -1 for the fill."""
    return np.pad(np.arange(1, length + 1), (before, after), mode) - 1


class RandomHorizontalFlip(Transform):
    """Mirror each image with probability `p`."""

    stage = "crop"
    batch_share = None  # type: ignore[assignment]
    p = Strength(high=1)

    @checked
    def __init__(self, p: Probability = 0.5) -> None:
        self.p = p

    def __call__(self, images: Tensor) -> Tensor:
        self._check(images)
        count, channels, height, width = images.shape
        corners = np.zeros((count, 2), np.int64)
        whole = Windows(corners, (height, width), _padded(height), _padded(width), 0, (0,) * channels)
        return primitives.for_batch(images).crop(images, whole, self.flips(count))

    def flips(self, count: int) -> Array:
        """Draw which of `count` images to mirror."""
        return draws.generator().random(count) < self.p


class Crop(Transform, ABC):
    stage = "crop"
    batch_share = None  # type: ignore[assignment]

    @abstractmethod
    def __call__(self, images: Tensor, *, flip: RandomHorizontalFlip | None = None) -> Tensor:
        """Crop the images. Given `flip`, return what it would make of the result."""

    @staticmethod
    def _flips(flip: RandomHorizontalFlip | None, count: int) -> Array:
        return np.zeros(count, bool) if flip is None else flip.flips(count)


class RandomCrop(Crop):
    """Pad each image and cut out a window of `size` at a random place.

    `padding` is one width for all sides, (left and right, top and bottom), or (left, top, right, bottom).
    """

    padding_share = Strength(1.0, high=1)

    @checked
    def __init__(
        self,
        size: Size,
        padding: Annotated[Count, FEW] | tuple[Count, ...] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        if isinstance(padding, tuple) and len(padding) not in (1, 2, 4):
            raise ArgumentError("padding", f"should be 1, 2 or 4 widths, got {padding}.")
        self.size = as_size(size)
        self.padding = padding
        self.pad_if_needed = pad_if_needed
        self.fill = fill
        self.padding_mode = padding_mode

    def __call__(self, images: Tensor, *, flip: RandomHorizontalFlip | None = None) -> Tensor:
        self._check(images)
        count, channels, height, width = images.shape
        sides = self.padding if isinstance(self.padding, tuple) else (self.padding or 0,)
        share = self.padding_share
        left, top, right, bottom = [round(side * share) for side in sides] * (4 // len(sides))
        spare_rows, spare_columns = top + height + bottom - self.size[0], left + width + right - self.size[1]
        if min(spare_rows, spare_columns) < 0 and not self.pad_if_needed and share == 1:
            raise ValueError(
                f"RandomCrop cannot cut {self.size[0]}×{self.size[1]} out of {height}×{width} images with "
                f"padding={self.padding}. Choose a smaller size, or set pad_if_needed=True."
            )
        # What is missing is added on both sides, so that the image can land anywhere in the window.
        short, narrow = max(0, -spare_rows), max(0, -spare_columns)
        rows = _padded(height, top + short, bottom + short, self.padding_mode)
        columns = _padded(width, left + narrow, right + narrow, self.padding_mode)
        places = (abs(spare_rows) + 1, abs(spare_columns) + 1)
        corners = (draws.generator().random((count, 2)) * places).astype(np.int64)
        fill = per_channel("fill", self.fill or 0, channels)
        windows = Windows(corners, self.size, rows, columns, left + narrow, fill)
        return primitives.for_batch(images).crop(images, windows, self._flips(flip, count))


class RandomResizedCrop(Crop):
    """Cut out a box that covers a share `scale` of the image and has a width over height in `ratio`,
    and resize it to `size`."""

    @checked
    def __init__(
        self,
        size: Size,
        scale: tuple[Probability, Positive] = (0.08, 1.0),
        ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size = as_size(size)
        self.scale = as_range("scale", scale)
        self.ratio = as_range("ratio", ratio)
        self.interpolation = interpolation
        self.antialias = antialias

    def __call__(self, images: Tensor, *, flip: RandomHorizontalFlip | None = None) -> Tensor:
        self._check(images)
        count, _, height, width = images.shape
        boxes = self.boxes(np.full(count, height), np.full(count, width))
        return primitives.for_batch(images).resized_crop(
            images, boxes, self._flips(flip, count), self.size, self.interpolation, self.antialias
        )

    def boxes(self, heights: Array, widths: Array) -> Array:
        """Draw N×4 (top, left, height, width) for images of the given sizes."""
        sizes = np.stack([heights, widths], axis=1).astype(np.int64)
        boxes, found = draws.boxes(draws.generator(), sizes, self.scale, self.ratio)
        # Where no attempt fits: the largest central box that has an allowed shape.
        widest = np.rint(sizes[:, ::-1] * (1 / self.ratio[0], self.ratio[1])).astype(np.int64)
        extents = widest.clip(1, sizes)
        return np.where(found[:, None], boxes, np.hstack([(sizes - extents) // 2, extents]))
