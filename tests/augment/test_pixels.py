import itertools

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_reg import augment as A
from lightning_reg.augment import primitives


@pytest.fixture
def steps_of(monkeypatch):
    monkeypatch.setattr(primitives.cpu, "edit", lambda images, steps: steps)
    return lambda transform: transform(torch.zeros(3000, 3, 1, 1, dtype=torch.uint8))


@pytest.mark.parametrize("center", [None, (3.0, 15.5)])
def test_rotation_equals_torchvisions(pictures, backend, assert_levels_close, center):
    images = pictures()
    out = A.RandomRotation((33, 33), center=center, fill=(1, 2, 3))(images)
    assert_levels_close(out, F.rotate(images, 33, center=center, fill=[1, 2, 3]), 0, strays=0.002)


def test_angles_are_uniform(steps_of, assert_same_distribution):
    (step,) = steps_of(A.RandomRotation(40))
    assert_same_distribution(np.degrees(np.arcsin(step.parameters[:, 1, 0])), np.linspace(-40, 40, 3000))


def test_color_jitter_draws_uniform_factors_in_every_order(steps_of, assert_same_distribution):
    steps = steps_of(A.ColorJitter(1.5, 0.2, (0.5, 0.7), 0.1))
    ranges = {"brightness": (0, 2.5), "contrast": (0.8, 1.2), "saturation": (0.5, 0.7), "hue": (-0.1, 0.1)}
    for edit, bounds in ranges.items():
        drawn = np.concatenate([step.parameters for step in steps if step.edit == edit])
        assert_same_distribution(drawn, np.linspace(*bounds, 3000))
    orders = [()] * 3000
    for step in steps:
        for row in step.rows:
            orders[row] += (step.edit,)
    assert all(75 < orders.count(order) < 175 for order in itertools.permutations(ranges))


def test_color_jitter_without_ranges_copies(pictures):
    assert torch.equal(A.ColorJitter(0, None)(pictures()), pictures())


def test_gaussian_noise_is_normal_and_independent(backend, assert_same_distribution):
    noise = A.GaussianNoise(0.02, 0.08)(torch.full((9, 3, 75, 75), 120, dtype=torch.uint8)) - 120.0
    assert_same_distribution(noise.flatten(), (255 * (0.02 + 0.08 * torch.randn(100_000))).round())
    centred = (noise - noise.mean()) / noise.std()
    for axis in range(4):
        assert (centred * centred.roll(1, axis)).mean().abs() < 0.015


def test_gaussian_noise_clips_or_wraps(backend):
    images = torch.full((1, 1, 2, 2), 250, dtype=torch.uint8)
    assert A.GaussianNoise(0.2, 0)(images).unique().tolist() == [255]
    assert A.GaussianNoise(0.2, 0, clip=False)(images).unique().tolist() == [45]


def test_erased_boxes_follow_torchvisions_distribution(assert_same_distribution):
    options = {"scale": (0.05, 0.5), "ratio": (0.2, 1.5)}
    erased = A.RandomErasing(0.7, value=1, **options)(torch.zeros(3000, 1, 24, 36, dtype=torch.uint8))[:, 0]
    erased = erased[erased.flatten(1).any(dim=1).bool()]
    assert len(erased) == pytest.approx(2100, abs=110)
    rows, columns = erased.amax(dim=2), erased.amax(dim=1)
    assert torch.equal(erased, rows[:, :, None] * columns[:, None])
    reference, image = v2.RandomErasing(**options), torch.empty(1, 24, 36)
    expected = [reference.make_params([image]) for _ in range(1500)]
    drawn = {"i": rows.argmax(1), "j": columns.argmax(1), "h": rows.sum(1), "w": columns.sum(1)}
    for name, values in drawn.items():
        assert_same_distribution(values, [box[name] for box in expected])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("count", [3, 90])
def test_erasing_floats_keeps_dtype_and_layout(backend, dtype, layout, count):
    images = torch.full((count, 3, 24, 24), 9, dtype=dtype).contiguous(memory_format=layout)
    out = A.RandomErasing(1, value=[-1.5, 0, 2])(images)
    assert (out.dtype, out.stride()) == (dtype, images.stride())
    assert out.movedim(1, 3).flatten(0, 2)[:1728].unique(dim=0).tolist() == [[-1.5, 0, 2], [9, 9, 9]]
    assert (images == 9).all()


def test_random_erasing_values(backend, assert_same_distribution):
    transform = A.RandomErasing(1, value="random")
    floats = transform(torch.full((30, 3, 20, 20), 99.0))
    assert_same_distribution(floats[floats != 99], torch.randn(10_000))
    levels = transform(torch.zeros(30, 3, 20, 20, dtype=torch.uint8))
    assert_same_distribution(levels[levels != 0], np.arange(10_200) % 255 + 1)


@pytest.mark.parametrize(("mean", "std"), [([0.4], [0.3]), ([0.5, 0.4, 0.1], [0.2, 0.3, 1.0])])
@pytest.mark.parametrize("width", [5, 301])
def test_normalize_equals_torchvisions(pictures, backend, mean, std, width):
    images = pictures(3, len(mean), 7, width)
    torch.testing.assert_close(A.Normalize(mean, std)(images), F.normalize(images / 255, mean, std))
