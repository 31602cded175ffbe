"""Random draws that several transforms share. All derive from torch's default CPU generator."""

import math

import numpy as np
import torch

from lightning_reg.augment.primitives.plans import Array

BOX_ATTEMPTS = 10  # as in the published Inception crop


def seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def generator() -> np.random.Generator:
    """A fresh generator for one call. NumPy's small draws cost a fraction of torch's."""
    return np.random.default_rng(seed())


def boxes(
    rng: np.random.Generator, sizes: Array, scale: tuple[float, float], ratio: tuple[float, float], margin: int = 0
) -> tuple[Array, Array]:
    """Draw a box in each image of the N×2 `sizes`: uniform in area, log-uniform in width over height.

    Return N×4 (top, left, height, width), and whether any attempt left `margin` pixels spare.
    The box is empty where none did.
    """
    limits, shape = sizes.T, (BOX_ATTEMPTS, len(sizes))
    side = np.sqrt(rng.uniform(*scale, shape) * (limits[0] * limits[1]))
    stretch = np.exp(rng.uniform(math.log(ratio[0]) / 2, math.log(ratio[1]) / 2, shape))
    attempts = np.rint([side / stretch, side * stretch])
    fits_down, fits_across = (attempts > 0) & (attempts <= limits[:, None] - margin)
    fits = fits_down & fits_across
    first, images = fits.argmax(axis=0), np.arange(len(sizes))
    found = fits[first, images]
    extents = attempts[:, first, images] * found
    corners = rng.random(extents.shape) * (limits - extents + 1)
    return np.concatenate([corners, extents]).T.astype(np.int64), found


def normal(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Standard normal values, made on a tensor's device from one draw of the CPU's generator."""
    source = torch.Generator(like.device).manual_seed(seed())
    return torch.randn(shape, generator=source, dtype=like.dtype, device=like.device)
