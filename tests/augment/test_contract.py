"""What holds for every transform."""

import pickle
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from lightning_reg import augment as A
from lightning_reg.augment import primitives
from lightning_reg.core.arguments import ArgumentError
from lightning_reg.functional import devices

# Each of these takes one step, so that a difference in rounding cannot grow in a later one.
SINGLE = [
    A.RandomCrop((9, 12), padding=[1, 2, 3, 4], pad_if_needed=True, fill=9),
    A.RandomCrop(11, padding=5, pad_if_needed=True, padding_mode="reflect"),
    A.RandomHorizontalFlip(),
    A.RandomResizedCrop((10, 14)),
    A.RandomResizedCrop((10, 14), antialias=False),
    A.RandomResizedCrop((10, 14), interpolation="nearest"),
    A.RandomRotation(180, fill=200),
    A.RandomRotation(180, "bilinear", center=(2, 3), fill=200),
    A.ColorJitter(contrast=0.9),
    A.GaussianNoise(0.1, 0.3),
    A.GaussianNoise(clip=False),
    A.RandAugment(1, 20),
    A.TrivialAugmentWide(interpolation="bilinear", fill=77),
    A.AugMix(8, chain_depth=1),
    A.RandomErasing(0.9, value=7),
    A.RandomErasing(0.9, value="random"),
    A.Normalize([0.4], [0.2]),
    A.MixUp(num_classes=4),
    A.CutMix(num_classes=4),
    A.RandomMix(4, p=0.8),
]
ALL = [*SINGLE, A.RandAugment(3), A.AutoAugment(), A.AugMix(), A.ColorJitter(0.4, 0.4, 0.4, 0.1)]
IMAGE = [transform for transform in ALL if transform.stage != "mix"]


def each(transforms):
    return pytest.mark.parametrize("transform", transforms, ids=lambda transform: type(transform).__name__)


def run(transform, images, seed=0):
    torch.manual_seed(seed)
    return A.Compose([transform])(images, torch.arange(len(images), device=images.device) % 4)[0]


def test_every_exported_image_transform_is_covered():
    assert {type(transform).__name__ for transform in ALL} == {
        name for name in A.__all__ if getattr(getattr(A, name), "stage", "") in ("crop", "pixels", "normalize", "mix")
    }


@each(ALL)
def test_input_is_neither_changed_nor_shared(transform, pictures, backend):
    images = pictures()
    out = run(transform, images)
    assert out.is_contiguous(memory_format=torch.channels_last)
    out.zero_()
    assert torch.equal(images, pictures())


@each(ALL)
def test_draws_come_from_torchs_generator_alone(transform, pictures):
    images = pictures(16)
    others = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    first, other, again = run(transform, images), run(transform, images, seed=1), run(transform, images)
    assert torch.equal(first, again)
    assert torch.equal(first, other) == (transform.stage == "normalize")
    assert others == pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002


@each([transform for transform in IMAGE if transform.stage != "normalize"])
def test_copies_of_one_image_get_their_own_draws(transform, pictures):
    assert len(transform(pictures(1).expand(16, -1, -1, -1)).unique(dim=0)) > 1


@each(ALL)
def test_strides_do_not_matter(transform, pictures, backend, assert_levels_close):
    images = pictures()
    spaced = images.repeat_interleave(2, dim=3)[..., ::2]
    for other in (images.contiguous(), spaced, images.mT.contiguous().mT):
        assert_levels_close(run(transform, other), run(transform, images), levels=1e-5)


@each(SINGLE)
@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(shape=st.tuples(st.integers(0, 9), st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 40)))
@example(shape=(0, 3, 5, 4))
@example(shape=(1, 1, 1, 1))
@example(shape=(40, 3, 2, 3))
@example(shape=(60, 3, 33, 29))
@example(shape=(60, 1, 28, 35))
def test_both_implementations_agree(transform, pictures, assert_levels_close, shape):
    images = pictures(*shape)
    with mock.patch.object(primitives, "cpu", primitives.device):
        expected = run(transform, images)
    levels = 1 if expected.dtype == torch.uint8 else 1e-5
    assert_levels_close(run(transform, images), expected, levels, strays=2e-4)


@pytest.mark.cuda
@each(SINGLE)
def test_a_gpu_agrees_and_never_synchronises(transform, pictures, assert_levels_close):
    images = pictures(60)
    on_gpu = images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = run(transform, on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_levels_close(out.cpu(), run(transform, images), 1 if out.dtype == torch.uint8 else 1e-5, 2e-4)


@pytest.mark.cuda
@each(SINGLE)
def test_a_transforms_draws_go_up_together(transform, pictures, monkeypatch):
    on_gpu, uploads, send = pictures(60).cuda(), [], devices.to_device
    run(transform, on_gpu)  # its constants stay there
    monkeypatch.setattr(devices, "to_device", lambda *arguments: uploads.append(1) or send(*arguments))
    run(transform, on_gpu)
    assert len(uploads) == {A.Normalize: 0, A.AugMix: 4}.get(type(transform), 1)  # AugMix has three chains


@each(ALL)
def test_no_value_is_read_back_from_the_device(transform, pictures):
    # Meta tensors have no values, so anything that would make a GPU wait fails on them.
    assert run(transform, pictures(40).to("meta")).is_meta


@each(SINGLE)
def test_autocast_changes_nothing(transform, pictures, monkeypatch):
    monkeypatch.setattr(primitives, "cpu", primitives.device)
    expected = run(transform, pictures(40))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(run(transform, pictures(40)), expected)


@each(ALL)
def test_pickle_and_repr_rebuild_it(transform, pictures):
    images = pictures()
    for copy in (pickle.loads(pickle.dumps(transform)), eval(repr(transform), vars(A))):
        assert torch.equal(run(copy, images), run(transform, images))


@each(IMAGE)
def test_wrong_input_is_refused_with_the_fix(transform, pictures):
    images = pictures()
    with pytest.raises(ValueError, match=r"image\[None\]"):
        transform(images[0])
    with pytest.raises(TypeError, match=r"image\[None\]"):
        transform(images.numpy())
    with pytest.raises(ValueError, match="permute"):
        transform(images.permute(0, 2, 3, 1))
    with pytest.raises(TypeError, match="uint8"):
        transform(images.long() if isinstance(transform, A.RandomErasing) else images / 255)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: A.RandomCrop(0), "size"),
        (lambda: A.RandomCrop([1, 2, 3]), "size"),
        (lambda: A.RandomCrop(8, [1, 2, 3]), "padding"),
        (lambda: A.RandomHorizontalFlip(1.5), "p"),
        (lambda: A.RandomResizedCrop(8, scale=(0.9, 0.1)), "scale"),
        (lambda: A.RandomRotation(5, expand=True), "expand"),
        (lambda: A.RandAugment(magnitude=31), "magnitude"),
        (lambda: A.RandAugment(interpolation="bicubic"), "interpolation"),
        (lambda: A.AutoAugment("mnist"), "policy"),
        (lambda: A.AugMix(chain_depth=0), "chain_depth"),
        (lambda: A.ColorJitter(hue=0.6), "hue"),
        (lambda: A.Normalize([124, 116, 104], [0.2]), "mean"),
        (lambda: A.Normalize([0.5], [0]), "std"),
        (lambda: A.RandomMix(3, 0, 0), "mixup_alpha"),
        (lambda: A.RandAugment(fill=[1, 2, 3])(torch.zeros(2, 1, 4, 4, dtype=torch.uint8)), "fill"),
        (lambda: A.RandomErasing(value=0.5)(torch.zeros(2, 1, 4, 4, dtype=torch.uint8)), "value"),
    ],
)
def test_a_bad_argument_is_named(make, name):
    with pytest.raises(ArgumentError) as error:
        make()
    assert error.value.name == name


def test_torchvisions_enums_are_accepted():
    transform = A.AutoAugment(v2.AutoAugmentPolicy.SVHN, v2.InterpolationMode.BILINEAR)
    assert (transform.policy, transform.interpolation) == ("svhn", "bilinear")


def test_importing_loads_no_heavy_library():
    code = "import sys, lightning_reg.augment; print({'lightning', 'torchvision'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
