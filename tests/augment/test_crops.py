import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_reg import augment as A
from lightning_reg.augment.primitives.cpu import resize_into


def tally(out, candidates):
    """How often each candidate occurs. Every output must be one of them."""
    matches = (out[:, None] == candidates).flatten(2).all(dim=2)
    assert matches.any(dim=1).all()
    return matches.sum(dim=0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("padding", [2, [1, 2], [3, 0, 1, 2]])
def test_random_crop_picks_evenly_among_torchvisions_windows(pictures, backend, mode, padding):
    image, fill = pictures(1, 3, 5, 6), [9, 8, 7] if mode == "constant" else 0
    padded = F.pad(image[0], padding, fill, mode)
    windows = padded.unfold(1, 6, 1).unfold(2, 7, 1).flatten(1, 2).transpose(0, 1)
    count = 100 * len(windows)
    counts = tally(A.RandomCrop((6, 7), padding, False, fill, mode)(image.expand(count, -1, -1, -1)), windows)
    assert 55 < counts.min() <= counts.max() < 145


def test_a_window_can_lie_wholly_in_the_padding(backend):
    out = A.RandomCrop(2, padding=5, fill=3)(torch.full((400, 1, 2, 2), 8, dtype=torch.uint8))
    assert set(out.sum(dim=(1, 2, 3)).tolist()) == {12, 17, 22, 32}


def test_pad_if_needed_pads_both_sides(pictures):
    image = pictures(1, 1, 4, 6)
    windows = F.pad(image[0], [0, 2]).unfold(1, 6, 1).transpose(0, 1).mT
    assert tally(A.RandomCrop(6, pad_if_needed=True)(image.expand(60, -1, -1, -1)), windows).all()
    with pytest.raises(ValueError, match="pad_if_needed"):
        A.RandomCrop(6)(image)


@pytest.mark.parametrize(("p", "lowest", "highest"), [(0, 0, 0), (0.3, 240, 360), (1, 1000, 1000)])
def test_flip(pictures, backend, p, lowest, highest):
    image = pictures(1, 3, 3, 5)
    counts = tally(A.RandomHorizontalFlip(p)(image.expand(1000, -1, -1, -1)), torch.cat([image.flip(3), image]))
    assert lowest <= counts[0] <= highest


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(7, 11), (23, 29), (53, 59)])
@pytest.mark.parametrize(("mode", "antialias"), [("bilinear", True), ("bilinear", False), ("nearest", False)])
def test_resized_crop_equals_torchvisions(pictures, backend, assert_levels_close, channels, size, mode, antialias):
    images = pictures(6, channels, 40, 47)
    transform = A.RandomResizedCrop(size, interpolation=mode, antialias=antialias)
    boxes = transform.boxes(np.full(6, 40), np.full(6, 47)).tolist()
    torch.manual_seed(0)
    expected = [
        F.resized_crop(image, *box, size, v2.InterpolationMode(mode), antialias)
        for image, box in zip(images, boxes, strict=True)
    ]
    assert_levels_close(transform(images), torch.stack(expected))


@pytest.mark.parametrize(("height", "width"), [(90, 120), (200, 40)])
def test_boxes_follow_torchvisions_distribution(assert_same_distribution, height, width):
    image, reference = torch.empty(3, height, width), v2.RandomResizedCrop(8)
    expected = np.array([list(reference.make_params([image]).values()) for _ in range(1500)])
    boxes = A.RandomResizedCrop(8).boxes(np.full(5000, height), np.full(5000, width))
    for column in range(4):
        assert_same_distribution(boxes[:, column], expected[:, column])


def test_boxes_stay_inside_images_of_mixed_sizes():
    sizes = np.random.default_rng(0).integers(1, 60, (2000, 2), dtype=np.int32)
    boxes = A.RandomResizedCrop(8).boxes(*sizes.T)
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] >= 1).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= sizes).all()


def test_boxes_fall_back_to_the_centre():
    boxes = A.RandomResizedCrop(8, scale=(0.9, 1)).boxes(np.array([30, 300]), np.array([300, 30]))
    assert boxes.tolist() == [[0, 130, 30, 40], [130, 0, 40, 30]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 3])
def test_resize_into_averages_fine_stripes_of_a_read_only_view(channels):
    stripes = np.zeros((70, 70, channels), np.uint8)
    stripes[:, ::2] = 200
    stripes.flags.writeable = False
    out = np.zeros((9, 9, channels), np.uint8)
    resize_into(stripes[3:66, 5:68], out)
    assert np.abs(out.astype(int) - 100).max() <= 3
