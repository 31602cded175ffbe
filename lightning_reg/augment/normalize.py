"""The step from uint8 to floats."""

from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge, Gt, Le
from torch import Tensor

from lightning_reg.augment import primitives
from lightning_reg.augment.base import Transform, per_channel
from lightning_reg.augment.primitives.plans import Scaling
from lightning_reg.core.arguments import checked

# The upper bounds catch statistics on the 0–255 scale.
Mean = Annotated[float, Ge(0), Le(1)]
Deviation = Annotated[float, Gt(0), Le(1)]


class Normalize(Transform):
    """Map uint8 images to float32 `(level / 255 − mean) / std`. One value stands for all channels."""

    stage = "normalize"
    batch_share = None  # type: ignore[assignment]

    @checked
    def __init__(
        self, mean: Mean | tuple[Mean, ...], std: Deviation | tuple[Deviation, ...], inplace: Literal[False] = False
    ) -> None:
        self.mean = mean
        self.std = std

    def __call__(self, images: Tensor) -> Tensor:
        scaling = self.scaling(images)
        return primitives.for_batch(images).normalize(images, scaling)

    def scaling(self, images: Tensor) -> Scaling:
        """Check the images, and return the map that normalises them."""
        self._check(images)
        channels = images.shape[1]
        mean, std = np.array([per_channel("mean", self.mean, channels), per_channel("std", self.std, channels)])
        return Scaling(1 / (255 * std), -mean / std)
