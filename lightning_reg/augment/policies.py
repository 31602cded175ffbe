"""The published policies that pick among named operations."""

import functools
from typing import Annotated, Literal, NamedTuple

import numpy as np
from annotated_types import Ge, Le
from torch import Tensor

from lightning_reg.augment import draws, primitives
from lightning_reg.augment.base import EnumAsValue, Fill, Interpolation, Transform
from lightning_reg.augment.menu import Menu, Scale
from lightning_reg.augment.operations import Canvas
from lightning_reg.core.arguments import FEW, AtLeastTwo, Count, Positive, PositiveCount, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Tried

# Every policy lists the operations in this order. Identity comes first, so that 0 skips a turn.
_BASIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Posterize", "Solarize")
_ENHANCING = ("Brightness", "Color", "Contrast", "Sharpness")
_NAMES = ("Identity", *_BASIC, "AutoContrast", "Equalize", *_ENHANCING, "Invert")
_WITHOUT_INVERT = len(_NAMES) - 1


class _Ranges(NamedTuple):
    """The strongest magnitudes of a policy. The defaults are AutoAugment's and RandAugment's."""

    shear: float = 0.3
    shift_share: float = 150 / 331
    shift_pixels: float = 0
    degrees: float = 30
    enhance: float = 0.9
    bits: tuple[int, int] = (8, 4)  # from the weakest


@functools.lru_cache(maxsize=32)
def _menu(ranges: _Ranges, bins: int, canvas: Canvas) -> Menu:
    scales = {
        "ShearX": (0, ranges.shear, True),
        "ShearY": (0, ranges.shear, True),
        "TranslateX": (0, ranges.shift_pixels + ranges.shift_share * canvas.width, True),
        "TranslateY": (0, ranges.shift_pixels + ranges.shift_share * canvas.height, True),
        "Rotate": (0, ranges.degrees, True),
        "Posterize": (*ranges.bits, False),
        "Solarize": (1, 0, False),
    } | dict.fromkeys(_ENHANCING, (0, ranges.enhance, True))
    return Menu([Scale(name, *scales.get(name, ())) for name in _NAMES], bins, canvas)


class _Policy(Transform):
    stage = "pixels"
    interpolation: str
    fill: Fill
    _ranges = _Ranges()

    def _menu(self, images: Tensor, bins: int) -> Menu:
        self._check(images)
        _, channels, height, width = images.shape
        return _menu(self._ranges, bins, Canvas(channels, height, width, self.interpolation, self.fill))


class RandAugment(_Policy):
    """Apply `num_ops` of 14 operations, drawn for each image, at one `magnitude` (Cubuk et al., 2020)."""

    @checked
    def __init__(
        self,
        num_ops: Annotated[Count, FEW] = 2,
        magnitude: Annotated[Count, Tried("linear", (3, 6, 9, 12, 15))] = 9,
        num_magnitude_bins: AtLeastTwo = 31,
        interpolation: Interpolation = "nearest",
        fill: Fill = None,
    ) -> None:
        if magnitude >= num_magnitude_bins:
            raise ArgumentError(
                "magnitude", f"should be less than num_magnitude_bins={num_magnitude_bins}, got {magnitude}."
            )
        self.num_ops = num_ops
        self.magnitude = magnitude
        self.num_magnitude_bins = num_magnitude_bins
        self.interpolation = interpolation
        self.fill = fill

    def __call__(self, images: Tensor) -> Tensor:
        menu, rng = self._menu(images, self.num_magnitude_bins), draws.generator()
        operations = rng.integers(_WITHOUT_INVERT, size=(self.num_ops, len(images)))
        return primitives.for_batch(images).edit(images, menu.steps(rng, operations, self.magnitude))


class TrivialAugmentWide(_Policy):
    """Apply one of 14 operations at a random magnitude from a wide range (Müller and Hutter, 2021)."""

    _ranges = _Ranges(shear=0.99, shift_share=0, shift_pixels=32, degrees=135, enhance=0.99, bits=(8, 2))

    @checked
    def __init__(
        self, num_magnitude_bins: AtLeastTwo = 31, interpolation: Interpolation = "nearest", fill: Fill = None
    ) -> None:
        self.num_magnitude_bins = num_magnitude_bins
        self.interpolation = interpolation
        self.fill = fill

    def __call__(self, images: Tensor) -> Tensor:
        menu, rng = self._menu(images, self.num_magnitude_bins), draws.generator()
        operations = rng.integers(_WITHOUT_INVERT, size=(1, len(images)))
        bins = rng.integers(self.num_magnitude_bins, size=operations.shape)
        return primitives.for_batch(images).edit(images, menu.steps(rng, operations, bins))


class AutoAugment(_Policy):
    """Apply one of the 25 pairs of operations that were learnt on a data set (Cubuk et al., 2019)."""

    @checked
    def __init__(
        self,
        policy: Annotated[Literal["imagenet", "cifar10", "svhn"], EnumAsValue] = "imagenet",
        interpolation: Interpolation = "nearest",
        fill: Fill = None,
    ) -> None:
        from torchvision import transforms

        self.policy = policy
        self.interpolation = interpolation
        self.fill = fill
        pairs = transforms.AutoAugment(transforms.AutoAugmentPolicy(policy)).policies
        table = [[(_NAMES.index(name), chance, level or 0) for name, chance, level in pair] for pair in pairs]
        self._table = np.array(table).T  # (operation, chance, bin) × 2 × 25

    def __call__(self, images: Tensor) -> Tensor:
        menu, rng = self._menu(images, 10), draws.generator()
        operations, chances, bins = self._table[..., rng.integers(self._table.shape[2], size=len(images))]
        operations = operations.astype(np.int64) * (rng.random(chances.shape) < chances)
        return primitives.for_batch(images).edit(images, menu.steps(rng, operations, bins.astype(np.int64)))


class AugMix(_Policy):
    """Blend each image with `mixture_width` chains of operations on it (Hendrycks et al., 2020).

    A chain has `chain_depth` operations, or one to three if that is -1.
    """

    _ranges = _Ranges(shift_share=1 / 3, bits=(4, 0))

    @checked
    def __init__(
        self,
        severity: Annotated[int, Ge(1), Le(10)] = 3,
        mixture_width: PositiveCount = 3,
        chain_depth: PositiveCount | Literal[-1] = -1,
        alpha: Positive = 1.0,
        all_ops: bool = True,
        interpolation: Interpolation = "bilinear",
        fill: Fill = None,
    ) -> None:
        self.severity = severity
        self.mixture_width = mixture_width
        self.chain_depth = chain_depth
        self.alpha = alpha
        self.all_ops = all_ops
        self.interpolation = interpolation
        self.fill = fill

    def __call__(self, images: Tensor) -> Tensor:
        menu, rng = self._menu(images, 10), draws.generator()
        count, backend = len(images), primitives.for_batch(images)
        shallowest, deepest = (1, 3) if self.chain_depth < 0 else (self.chain_depth, self.chain_depth)
        end = _WITHOUT_INVERT if self.all_ops else _NAMES.index(_ENHANCING[0])
        batches = [images]
        for _ in range(self.mixture_width):
            operations = rng.integers(1, end, size=(deepest, count))
            operations *= np.arange(deepest)[:, None] < rng.integers(shallowest, deepest + 1, size=count)
            bins = rng.integers(self.severity, size=operations.shape)
            batches.append(backend.edit(images, menu.steps(rng, operations, bins)))
        kept = rng.beta(self.alpha, self.alpha, (count, 1))
        chains = rng.dirichlet([self.alpha] * self.mixture_width, count)
        return backend.weighted_sum(batches, np.hstack([kept, (1 - kept) * chains]))
