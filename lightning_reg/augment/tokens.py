"""Transforms of N×T token ids. Padding and special tokens are never touched."""

from typing import Annotated

import numpy as np
import torch
from annotated_types import Ge
from torch import Tensor

from lightning_reg.augment import draws
from lightning_reg.augment.base import Transform
from lightning_reg.augment.primitives.plans import Array
from lightning_reg.core.arguments import Count, Share, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength
from lightning_reg.functional.devices import to_device


class RandomMasking(Transform):
    """Replace each token with `mask_id`, with chance `p`.

    `special_ids` lists padding and whatever else must stay. Our DataModules fill in both from their tokenizer.
    """

    stage = "tokens"
    p = Strength(below=1, scales=False)

    @checked
    def __init__(self, p: Share = 0.1, *, mask_id: Count | None = None, special_ids: tuple[int, ...] = (0,)) -> None:
        self.p, self.mask_id, self.special_ids = p, mask_id, special_ids

    def __call__(self, ids: Tensor) -> Tensor:
        name = type(self).__name__
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(
                f"{name} takes a batch of token ids of shape N×T. For one text, call transform(ids[None])[0]."
            )
        if self.mask_id is None:
            raise ArgumentError("mask_id", f"is needed: the token that {name} writes.")
        chosen = to_device(torch.from_numpy(self._choose(draws.generator(), *ids.shape)), ids.device)
        for special in self.special_ids:
            chosen &= ids != special
        return ids.masked_fill(chosen, self.mask_id)

    def _choose(self, rng: np.random.Generator, count: int, length: int) -> Array:
        return rng.random((count, length)) < self.p


class SpanMasking(RandomMasking):
    """Mask runs of tokens with geometric lengths of mean `mean_length`, which cover the share `p` on average."""

    @checked
    def __init__(
        self,
        p: Share = 0.15,
        mean_length: Annotated[float, Ge(1)] = 3.0,
        *,
        mask_id: Count | None = None,
        special_ids: tuple[int, ...] = (0,),
    ) -> None:
        super().__init__(p, mask_id=mask_id, special_ids=special_ids)
        self.mean_length = mean_length
        if p > mean_length / (mean_length + 1):
            raise ArgumentError("p", f"is too high for spans of {mean_length} tokens. Raise mean_length.")

    def _choose(self, rng: np.random.Generator, count: int, length: int) -> Array:
        # A chain of two states, started in its steady state, so that every place is masked equally often.
        goes_on, starts = 1 - 1 / self.mean_length, self.p / (1 - self.p) / self.mean_length
        chances, chosen = rng.random((length, count)), np.empty((length, count), bool)
        for place, chance in enumerate(chances):
            chosen[place] = chance < (np.where(chosen[place - 1], goes_on, starts) if place else self.p)
        return chosen.T
