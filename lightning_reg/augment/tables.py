"""Transforms of N×F rows."""

import torch
from torch import Tensor

from lightning_reg.augment import draws
from lightning_reg.augment.base import Transform
from lightning_reg.core.arguments import Positive, checked
from lightning_reg.core.strength import Strength
from lightning_reg.functional.devices import constant


class FeatureNoise(Transform):
    """Add Gaussian noise to the continuous `columns`; by default to all.

    `TabularDataModule` hands its transforms the standardised continuous columns alone.
    """

    stage = "rows"
    std = Strength(scales=False)

    @checked
    def __init__(self, std: Positive = 0.1, columns: list[int] | None = None) -> None:
        self.std, self.columns = std, columns

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2 or not x.is_floating_point():
            raise ValueError(
                f"FeatureNoise takes a batch of floats of shape N×F, got {x.dtype} of shape {tuple(x.shape)}."
            )
        if self.columns is None:
            return x.add(draws.normal(x.shape, x), alpha=self.std)
        out, columns = x.clone(), constant(x.device, tuple(self.columns), torch.int64)
        out[:, columns] += self.std * draws.normal((len(x), len(self.columns)), x)
        return out
