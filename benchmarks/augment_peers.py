"""The same work in albumentations, timm and torchvision, each in every form that could be its fastest.

Peers start from images that are already in the form they like best, and end with one batch, as we do.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import timm.data
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torchvision.transforms import v2

MEAN, STD, CLASSES = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 10
Calls = dict[str, Callable[[], Any]]  # keyed "library" or "library (form)"


def albumentations_rand_augment() -> A.SomeOf:
    """It has no RandAugment: these are its 14 like operations at magnitude 9, in their cheapest modes."""
    affine = partial(A.Affine, interpolation=cv2.INTER_NEAREST, p=1)
    tone = partial(A.RandomBrightnessContrast, brightness_by_max=False, p=1)
    operations = [
        A.NoOp(p=1),
        affine(shear={"x": (-5, 5), "y": (0, 0)}),
        affine(shear={"x": (0, 0), "y": (-5, 5)}),
        affine(translate_percent={"x": (-0.14, 0.14), "y": (0, 0)}),
        affine(translate_percent={"x": (0, 0), "y": (-0.14, 0.14)}),
        A.Rotate(9, interpolation=cv2.INTER_NEAREST, p=1),
        A.RandomBrightnessContrast(0.27, 0, p=1),
        A.ColorJitter(brightness=0, contrast=0, saturation=0.27, hue=0, p=1),
        tone(0, 0.27),
        A.Sharpen(p=1),
        A.Posterize(7, p=1),
        A.Solarize((0.7, 0.7), p=1),
        A.AutoContrast(p=1),
        A.Equalize(p=1),
    ]
    return A.SomeOf(operations, n=2, replace=True, p=1)


def timm_rand_augment() -> Callable[..., Any]:
    """timm's RandAugment with the same 14 operations, each of them always applied."""
    names = "ShearX ShearY TranslateXRel TranslateYRel Rotate Brightness Color Contrast Sharpness"
    names += " PosterizeOriginal Solarize AutoContrast Equalize"
    settings = {"interpolation": Image.Resampling.NEAREST}
    operations = auto_augment.rand_augment_ops(3, 1.0, settings, names.split())
    return auto_augment.RandAugment([*operations, lambda image: image], num_layers=2)


class Peers:
    """Builds the peers' calls on one N×H×W×C batch."""

    def __init__(self, pixels: np.ndarray, labels: Tensor) -> None:
        self.pixels, self.labels, self.size = pixels, labels, pixels.shape[1]
        self.pictures = [Image.fromarray(image) for image in pixels]
        self.tensors = list(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous())

    def albumentations(self, *transforms: Any) -> Calls:
        # A lone transform is called bare, which spares it the checks of Compose.
        transform = A.Compose(transforms) if len(transforms) > 1 else transforms[0]
        return {"albumentations": lambda: _collate([transform(image=image)["image"] for image in self.pixels])}

    def pillow(self, name: str, *transforms: Any) -> Calls:
        transform = _chain(transforms)
        return {name: lambda: _collate([np.asarray(transform(picture)) for picture in self.pictures])}

    def tensor(self, *transforms: Any) -> Calls:
        transform = _chain(transforms)
        return {"torchvision (tensor)": lambda: torch.stack([transform(image) for image in self.tensors])}

    def torchvision(self, *transforms: Any) -> Calls:
        return self.pillow("torchvision (PIL)", *transforms) | self.tensor(*transforms)

    def pipeline(self) -> Calls:
        size = self.size
        crop_and_flip = v2.RandomCrop(size, 4), v2.RandomHorizontalFlip()
        theirs = A.Pad(4), A.RandomCrop(size, size), A.HorizontalFlip(), albumentations_rand_augment()
        levels = (
            self.albumentations(*theirs)
            | self.pillow("timm", *crop_and_flip, timm_rand_augment())
            | self.torchvision(*crop_and_flip, v2.RandAugment(2, 9))
        )
        floats = {name: _chain([_normalize], call) for name, call in levels.items()}
        floats["albumentations (own Normalize)"] = self.albumentations(*theirs, A.Normalize(MEAN, STD))[
            "albumentations"
        ]
        # Every peer gets timm's in-place MixUp with one weight for the batch, the cheapest that there is.
        mixup = timm.data.Mixup(0.2, label_smoothing=0, num_classes=CLASSES)
        return {name: _chain([lambda x: mixup(x, self.labels)], call) for name, call in floats.items()}

    def alone(self) -> dict[str, Calls]:
        size, nearest = self.size, {"interpolation": Image.Resampling.NEAREST}
        augmix = auto_augment.augment_and_mix_transform("augmix-m3-w3", {"interpolation": Image.Resampling.BILINEAR})
        batch = torch.stack(self.tensors)
        floats = _normalize(batch)
        erasing = RandomErasing(device="cpu")
        return {
            "RandomCrop": self.albumentations(A.Pad(4), A.RandomCrop(size, size))
            | self.torchvision(v2.RandomCrop(size, 4)),
            "RandomHorizontalFlip": self.albumentations(A.HorizontalFlip())
            | self.torchvision(v2.RandomHorizontalFlip()),
            "RandomResizedCrop": self.albumentations(A.RandomResizedCrop((size, size)))
            | self.pillow("timm", timm.data.RandomResizedCropAndInterpolation(size))
            | self.torchvision(v2.RandomResizedCrop(size)),
            "RandomResizedCrop to half size": self.albumentations(
                A.RandomResizedCrop((size // 2, size // 2), area_for_downscale="image")
            )
            | self.pillow("timm", timm.data.RandomResizedCropAndInterpolation(size // 2))
            | self.torchvision(v2.RandomResizedCrop(size // 2)),
            "RandomRotation": self.albumentations(A.Rotate(30, cv2.INTER_NEAREST, p=1))
            | self.torchvision(v2.RandomRotation(30)),
            "RandomRotation, bilinear": self.albumentations(A.Rotate(30, p=1))
            | self.torchvision(v2.RandomRotation(30, "bilinear")),
            "ColorJitter": self.albumentations(A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1))
            | self.torchvision(v2.ColorJitter(0.4, 0.4, 0.4, 0.1)),
            "GaussianNoise": self.albumentations(A.GaussNoise((0.1, 0.1), p=1))
            | {"torchvision": partial(v2.GaussianNoise(), batch)},
            "RandAugment": self.albumentations(albumentations_rand_augment())
            | self.pillow("timm", timm_rand_augment())
            | self.torchvision(v2.RandAugment(2, 9)),
            "AutoAugment": self.pillow("timm", auto_augment.auto_augment_transform("original", nearest))
            | self.torchvision(v2.AutoAugment()),
            "TrivialAugmentWide": self.torchvision(v2.TrivialAugmentWide()),
            "AugMix": self.pillow("timm", augmix) | self.torchvision(v2.AugMix()),
            "RandomErasing": self.albumentations(A.Erasing())
            | self.tensor(v2.RandomErasing())
            | {"timm": lambda: erasing(batch.clone())},
            "Normalize": self.albumentations(A.Normalize(MEAN, STD)) | {"timm": partial(_normalize, batch)},
            "MixUp": self._mixers(floats, 0.2, 0, v2.MixUp(alpha=0.2, num_classes=CLASSES)),
            "CutMix": self._mixers(floats, 0, 1, v2.CutMix(num_classes=CLASSES)),
            "RandomMix": self._mixers(floats, 0.2, 1),
        }

    def _mixers(self, x: Tensor, mixup_alpha: float, cutmix_alpha: float, theirs: Any = None) -> Calls:
        """timm overwrites its input, so it is given a copy. torchvision draws once for the whole batch."""
        mixer = timm.data.Mixup(mixup_alpha, cutmix_alpha, mode="elem", label_smoothing=0, num_classes=CLASSES)
        calls: Calls = {"timm": lambda: mixer(x.clone(), self.labels)}
        return calls | ({"torchvision": partial(theirs, x, self.labels)} if theirs else {})


def _chain(functions: Any, source: Callable[..., Any] = lambda value: value) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        value = source(*arguments)
        for function in functions:
            value = function(value)
        return value

    return call


def _collate(images: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def _normalize(batch: Tensor) -> Tensor:
    """As in timm's loader: once for the batch, in place, and on planes, where torch is fastest."""
    mean, std = 255 * torch.tensor([MEAN, STD])[..., None, None]
    return batch.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)
