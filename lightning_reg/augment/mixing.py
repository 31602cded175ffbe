"""MixUp and CutMix: each sample takes a share of another one, and of its label."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment import draws, primitives
from lightning_reg.augment.base import Transform
from lightning_reg.augment.normalize import Normalize
from lightning_reg.augment.primitives.plans import Mixing, Scaling
from lightning_reg.core.arguments import NonNegative, Positive, PositiveCount, Probability, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.functional.targets import soft_targets

Inputs = TypeVar("Inputs", bound=Tensor | Sequence[Tensor])


class RandomMix(Transform):
    """Give each sample MixUp or CutMix, with equal chance. An alpha of 0 turns that one off.

    `p` is the chance that a sample is mixed at all. Inputs without spatial dimensions get MixUp alone.
    Of several inputs, the first spatial one sets the boxes; inputs of another shape are blended with the
    box's share, so that one label is right for all.
    """

    stage = "mix"

    @checked
    def __init__(
        self,
        num_classes: PositiveCount | None,
        mixup_alpha: NonNegative = 0.2,
        cutmix_alpha: NonNegative = 1.0,
        p: Probability = 1.0,
    ) -> None:
        if not (mixup_alpha or cutmix_alpha):
            raise ArgumentError("mixup_alpha", "is 0 and so is cutmix_alpha, so nothing would be mixed.")
        self.num_classes = num_classes
        self.mixup_alpha = mixup_alpha
        self.cutmix_alpha = cutmix_alpha
        self.p = p

    def __call__(self, x: Inputs, y: Tensor, *, normalize: Normalize | None = None) -> tuple[Inputs, Tensor]:
        """Return the mixed inputs and N×K probabilities. Given `normalize`, apply it in the same pass."""
        inputs: Any = x if isinstance(x, list | tuple) else [x]
        scalings = [normalize.scaling(batch) if normalize else None for batch in inputs]
        targets = self._targets(inputs, y)
        space = self._space(inputs)
        in_space, elsewhere = self._draw(len(targets), space)

        def mix(batch: Tensor, scaling: Scaling | None = None) -> Tensor:
            mixing = in_space if batch.shape[2:] == space else elsewhere
            if scaling:
                return primitives.for_batch(batch).normalize(batch, scaling, mixing)
            if mixing.weights is not None and not (batch.is_floating_point() or batch.dtype == torch.uint8):
                raise TypeError(
                    f"{type(self).__name__} cannot blend {batch.dtype} inputs: a mean of token ids or "
                    "category codes means nothing. Mix their embeddings, or convert true numbers to float."
                )
            return primitives.for_batch(batch).mix(batch, mixing)

        mixed: Any = list(map(mix, inputs, scalings))
        if isinstance(x, tuple):
            mixed = tuple(mixed)
        return (mixed[0] if isinstance(x, Tensor) else mixed), mix(targets)

    def _targets(self, inputs: Sequence[Any], y: Any) -> Tensor:
        name = type(self).__name__
        if not inputs or not all(isinstance(batch, Tensor) for batch in (*inputs, y)):
            got = ", ".join(type(batch).__name__ for batch in inputs)
            raise TypeError(
                f"{name} takes a tensor or a list of tensors, and a tensor of labels; "
                f"got ({got}) and {type(y).__name__}."
            )
        if y.ndim == 0 or any(batch.shape[:1] != y.shape[:1] for batch in inputs):
            got = ", ".join(str(tuple(batch.shape)) for batch in inputs)
            raise ValueError(f"{name} takes a batch of N samples and N labels, got {got} and labels {tuple(y.shape)}.")
        if self.num_classes is not None:
            # A column of labels is one label for each sample, not a map of them.
            column = y.shape[1:] == (1,) and not y.is_floating_point()
            return soft_targets(y[:, 0] if column else y, self.num_classes)
        if y.is_floating_point() and y.ndim > 1:
            return y
        raise ArgumentError("num_classes", "is needed unless the targets are N×K probabilities.")

    def _space(self, inputs: Sequence[Tensor]) -> tuple[int, ...]:
        """The spatial shape that boxes are cut from. Empty if CutMix takes no part."""
        space = next((tuple(batch.shape[2:]) for batch in inputs if batch.ndim > 2), ())
        if not space and not self.mixup_alpha:
            raise ValueError(
                f"CutMix needs inputs of shape N×C×T, N×C×H×W or N×C×D×H×W, got {tuple(inputs[0].shape)}. "
                "Use MixUp for these (mixup_alpha above 0)."
            )
        return space if self.cutmix_alpha else ()

    def _draw(self, count: int, space: tuple[int, ...]) -> tuple[Mixing, Mixing]:
        """Return the mixing for tensors of that spatial shape, and the equivalent blend for all others."""
        rng = draws.generator()
        # A random rotation of the batch makes every other sample an equally likely partner, in sorted
        # batches too, and never the sample itself.
        shift = 1 + int(rng.random() * (count - 1)) if count > 1 else 0
        chance = rng.random(count)
        cut = chance < self.p * (0 if not space else 0.5 if self.mixup_alpha else 1)
        weights = None
        if self.mixup_alpha:
            weights = rng.beta(self.mixup_alpha, self.mixup_alpha, count) * ((chance < self.p) & ~cut)
        if not space:
            return Mixing(shift, weights), Mixing(shift, weights)
        # Boxes have the input's proportions and a Beta share of its volume, and are clipped at its edges.
        lengths = np.array(space)[:, None]
        sides = rng.beta(self.cutmix_alpha, self.cutmix_alpha, count) ** (1 / len(space)) * cut
        reach = (sides / 2 * lengths).astype(np.int64)
        centres = (rng.random(reach.shape) * lengths).astype(np.int64)
        boxes = np.array([np.maximum(centres - reach, 0), np.minimum(centres + reach, lengths)])
        shares = (boxes[1] - boxes[0]).prod(axis=0) / math.prod(space)
        return Mixing(shift, weights, boxes.T), Mixing(shift, shares if weights is None else shares + weights)


class MixUp(RandomMix):
    """Blend each sample with another, with a weight from Beta(alpha, alpha) (Zhang et al., 2018)."""

    @checked
    def __init__(self, *, alpha: Positive = 1.0, num_classes: PositiveCount | None = None) -> None:
        super().__init__(num_classes, mixup_alpha=alpha, cutmix_alpha=0)
        self.alpha = alpha


class CutMix(RandomMix):
    """Paste a box of another sample into each, and weigh the labels by its area (Yun et al., 2019)."""

    @checked
    def __init__(self, *, alpha: Positive = 1.0, num_classes: PositiveCount | None = None) -> None:
        super().__init__(num_classes, mixup_alpha=0, cutmix_alpha=alpha)
        self.alpha = alpha
