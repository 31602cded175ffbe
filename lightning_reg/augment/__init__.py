"""Transforms that take a whole batch and draw for each sample."""

from lightning_reg.augment.base import Transform
from lightning_reg.augment.compose import Compose
from lightning_reg.augment.crops import RandomCrop, RandomHorizontalFlip, RandomResizedCrop
from lightning_reg.augment.mixing import CutMix, MixUp, RandomMix
from lightning_reg.augment.normalize import Normalize
from lightning_reg.augment.pixels import ColorJitter, GaussianNoise, RandomErasing, RandomRotation
from lightning_reg.augment.policies import AugMix, AutoAugment, RandAugment, TrivialAugmentWide

__all__ = [
    "AugMix",
    "AutoAugment",
    "ColorJitter",
    "Compose",
    "CutMix",
    "GaussianNoise",
    "MixUp",
    "Normalize",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomMix",
    "RandomResizedCrop",
    "RandomRotation",
    "Transform",
    "TrivialAugmentWide",
]
