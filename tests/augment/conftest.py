import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_reg.augment import primitives
from lightning_reg.augment.primitives import cpu  # noqa: F401  (imported on first use, and tests replace it)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "torch"])
def backend(request, monkeypatch):
    """Run the test on each implementation of the primitives."""
    if request.param == "torch":
        monkeypatch.setattr(primitives, "cpu", primitives.device)


@pytest.fixture(scope="session")
def pictures():
    """Make channels-last batches with shapes, grain, and another range of levels in each channel."""

    def make(count=6, channels=3, height=21, width=26):
        rng = np.random.default_rng(0)
        coarse = torch.from_numpy(rng.random((count, channels, 4, 4)))
        shapes = F.interpolate(coarse, (height, width), mode="bilinear")
        levels = (shapes + 0.2 * torch.from_numpy(rng.random(shapes.shape))) / 1.2 * 255
        return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)

    return make


@pytest.fixture(scope="session")
def assert_levels_close():
    def check(actual, expected, levels=1, strays=0.0):
        """`strays` is the share of values that may be further off, where a warp picked a neighbour."""
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        far = (actual.float() - expected.float()).abs() > levels
        assert far.sum() <= strays * far.numel()

    return check


@pytest.fixture(scope="session")
def assert_same_distribution():
    def check(first, second):
        """Two-sample Kolmogorov–Smirnov test at a level of about 1e-5."""
        first, second = np.sort(first), np.sort(second)
        points = np.concatenate([first, second])
        first_cdf, second_cdf = (np.searchsorted(s, points, "right") / len(s) for s in (first, second))
        assert np.abs(first_cdf - second_cdf).max() < 2.5 * (1 / len(first) + 1 / len(second)) ** 0.5

    return check
