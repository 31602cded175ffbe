"""Transforms that take a whole batch and draw for each sample."""

from lightning_reg.augment.back_translation import BackTranslation
from lightning_reg.augment.base import Transform
from lightning_reg.augment.compose import Compose
from lightning_reg.augment.crops import RandomCrop, RandomHorizontalFlip, RandomResizedCrop
from lightning_reg.augment.mixing import CutMix, MixUp, RandomMix
from lightning_reg.augment.normalize import Normalize
from lightning_reg.augment.pixels import ColorJitter, GaussianNoise, RandomErasing, RandomRotation
from lightning_reg.augment.policies import AugMix, AutoAugment, RandAugment, TrivialAugmentWide
from lightning_reg.augment.spectrograms import RandomEqualizer, SpecAugment
from lightning_reg.augment.synonyms import SynonymReplacement
from lightning_reg.augment.tables import FeatureNoise
from lightning_reg.augment.tokens import RandomMasking, SpanMasking
from lightning_reg.augment.waveforms import AddNoise, PitchShift, TimeStretch

__all__ = [
    "AddNoise",
    "AugMix",
    "AutoAugment",
    "BackTranslation",
    "ColorJitter",
    "Compose",
    "CutMix",
    "FeatureNoise",
    "GaussianNoise",
    "MixUp",
    "Normalize",
    "PitchShift",
    "RandAugment",
    "RandomCrop",
    "RandomEqualizer",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomMasking",
    "RandomMix",
    "RandomResizedCrop",
    "RandomRotation",
    "SpanMasking",
    "SpecAugment",
    "SynonymReplacement",
    "TimeStretch",
    "Transform",
    "TrivialAugmentWide",
]
