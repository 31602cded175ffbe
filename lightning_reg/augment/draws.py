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
    rng: np.random.Generator,
    sizes: Array,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    margin: int = 0,
) -> tuple[Array, Array]:
    """Draw a box in each image of the N×2 `sizes`: uniform in area, log-uniform in width over height.

    Return N×4 (top, left, height, width), and whether any attempt left `margin` pixels spare.
    The box is empty where none did.
    """
    shape = (len(sizes), BOX_ATTEMPTS)
    area = rng.uniform(*scale, shape) * sizes.prod(axis=1, keepdims=True)
    aspect = np.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1]), shape))
    heights, widths = np.rint(np.sqrt([area / aspect, area * aspect])).astype(np.int64)
    room = sizes - margin
    fits = (heights > 0) & (widths > 0) & (heights <= room[:, :1]) & (widths <= room[:, 1:])
    first = np.arange(len(sizes)), fits.argmax(axis=1)
    found = fits[first]
    extents = np.stack([heights[first], widths[first]], axis=1) * found[:, None]
    return np.hstack([rng.integers(sizes - extents + 1), extents]), found
