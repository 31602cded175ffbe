"""Each operation against torchvision's."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_reg.augment import primitives
from lightning_reg.augment.operations import Canvas, operation
from lightning_reg.augment.primitives.plans import Step

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("channels", [1, 3])]

WARPS = {
    "ShearX": [-0.97, -0.09, 0.0, 0.27],
    "ShearY": [-0.27, 0.09, 0.97],
    "TranslateX": [-40, -3.9, 0, 5.2],
    "TranslateY": [-5.2, 3.9, 40],
    "Rotate": [-130, -9, 0, 28, 180],
}
FACTORS = [-0.99, -0.27, 0, 0.27, 0.99]
# With the levels by which each may differ: torchvision rounds down, and rounds its grey image too.
COLORS = {
    "Brightness": (FACTORS, 1),
    "Color": (FACTORS, 2),
    "Contrast": (FACTORS, 2),
    "Sharpness": (FACTORS, 1),
    "Hue": ([-0.5, -0.1, 0, 0.03, 0.4], 1),
    "Posterize": ([0, 1, 4, 7, 8], 0),
    "Solarize": ([0, 0.3, 0.5, 1], 0),
    "AutoContrast": ([0, 0, 0], 1),
    "Equalize": ([0, 0, 0], 0),
    "Invert": ([0], 0),
}


def ours(name, images, magnitudes, interpolation="nearest", fill=None):
    found = operation(name, np.array(magnitudes, float), Canvas(*images.shape[1:], interpolation, fill))
    steps = [Step(found.edit, np.arange(len(images)), found.parameters, found.fill)] if found else []
    return primitives.for_batch(images).edit(images, steps)


def theirs(name, images, magnitudes, interpolation="nearest", fill=None):
    def one(image, magnitude):
        if name == "Hue":
            return F.adjust_hue(image, magnitude)
        apply = v2.RandAugment()._apply_image_or_video_transform
        return apply(image, name, magnitude, v2.InterpolationMode(interpolation), {"others": fill})

    return torch.stack(list(map(one, images, magnitudes)))


@pytest.mark.parametrize("name", COLORS)
def test_colour_operations(name, channels, pictures, assert_levels_close):
    magnitudes, levels = COLORS[name]
    images = pictures(len(magnitudes), channels, 37, 45)
    assert_levels_close(ours(name, images, magnitudes), theirs(name, images, magnitudes), levels)


@pytest.mark.parametrize("name", COLORS)
@pytest.mark.parametrize("size", [(2, 5), (3, 3), (20, 20)])
def test_flat_tiny_and_extreme_images(name, size, channels, pictures, assert_levels_close):
    images = pictures(4, channels, *size)
    images[0], images[1, 0], images[2] = 255, 90, (images[2] > 128) * 255
    magnitudes, levels = [COLORS[name][0][-1]] * 4, COLORS[name][1]
    assert_levels_close(ours(name, images, magnitudes), theirs(name, images, magnitudes), levels)


@pytest.mark.parametrize("name", WARPS)
@pytest.mark.parametrize(("interpolation", "filled"), [("nearest", False), ("nearest", True), ("bilinear", False)])
def test_warps(name, interpolation, filled, channels, pictures, assert_levels_close):
    images = pictures(len(WARPS[name]), channels)
    arguments = name, images, WARPS[name], interpolation, (10, 200, 90)[:channels] if filled else None
    exact = interpolation == "nearest"
    assert_levels_close(ours(*arguments), theirs(*arguments), 0 if exact else 1, 0.002 if exact else 0)


def test_bilinear_warps_blend_into_the_fill(channels):
    images = torch.full((1, channels, 9, 9), 200, dtype=torch.uint8)
    # The top line moves by a quarter of a pixel, and the bottom one by more than four.
    out = ours("ShearX", images, [0.5], "bilinear", 100)
    assert out[0, :, 0, -1].tolist() == [175] * channels
    assert out[0, :, -1, -1].tolist() == [100] * channels
