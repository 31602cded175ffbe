"""MixUp and CutMix: each sample takes a share of another one, and of its label."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment import draws, primitives
from lightning_reg.augment.base import Transform
from lightning_reg.augment.normalize import Normalize
from lightning_reg.augment.primitives.plans import Array, Mixing, Scaling
from lightning_reg.core.arguments import NonNegative, Positive, PositiveCount, Probability, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.strength import Strength
from lightning_reg.functional.devices import upload
from lightning_reg.functional.targets import soft_targets

# Below this length most of the usual boxes would hold no pixel.
_SHORT_AXIS = 8


class Plan(NamedTuple):
    """One batch's draws: for tensors of the spatial shape `space`, and the equivalent blend for all others."""

    space: tuple[int, ...]
    in_space: Mixing
    elsewhere: Mixing
    # For labels that cannot be blended: which samples take their partner's, under each of the two.
    swaps: tuple[Any, Any] = (None, None)

    def with_swaps(self, rng: np.random.Generator, count: int) -> "Plan":
        chances = rng.random(count)  # the same for all of a sample's labels
        first, second = (None if m.weights is None else chances < m.weights for m in (self.in_space, self.elsewhere))
        return self._replace(swaps=(first, second))

    def on(self, device: torch.device) -> "Plan":
        """Send all the draws in one upload."""
        if device.type == "cpu":
            return self
        shift, weights, boxes = self.in_space
        weights, boxes, shares, *swaps = upload(device, weights, boxes, self.elsewhere.weights, *self.swaps)
        return Plan(self.space, Mixing(shift, weights, boxes), Mixing(shift, shares), tuple(swaps))

    def apply(self, name: str, batch: Tensor, scaling: Scaling | None = None) -> Tensor:
        mixing = self.in_space if batch.shape[2:] == self.space else self.elsewhere
        if scaling:
            return primitives.for_batch(batch).normalize(batch, scaling, mixing)
        if mixing.weights is not None and not (batch.is_floating_point() or batch.dtype == torch.uint8):
            raise TypeError(
                f"{name} cannot blend {batch.dtype} inputs: a mean of token ids or category codes means nothing. "
                "Mix their embeddings, or convert true numbers to float."
            )
        return primitives.for_batch(batch).mix(batch, mixing)


def require_an_alpha(mixup_alpha: float, cutmix_alpha: float) -> None:
    if not (mixup_alpha or cutmix_alpha):
        raise ArgumentError("mixup_alpha", "is 0 and so is cutmix_alpha, so nothing would be mixed.")


def check_batch(name: str, inputs: Sequence[Any], y: Any) -> None:
    if not inputs or not all(isinstance(batch, Tensor) for batch in (*inputs, y)):
        got = ", ".join(type(batch).__name__ for batch in inputs)
        raise TypeError(
            f"{name} takes a tensor or a list of tensors, and a tensor of labels; got ({got}) and {type(y).__name__}."
        )
    if y.ndim == 0 or any(batch.shape[:1] != y.shape[:1] for batch in inputs):
        got = ", ".join(str(tuple(batch.shape)) for batch in inputs)
        raise ValueError(f"{name} takes a batch of N samples and N labels, got {got} and labels {tuple(y.shape)}.")


def shared_device(tensors: Sequence[Tensor]) -> torch.device:
    """Return where all of them are, or else the host, from which each can be sent its own draws."""
    devices = {tensor.device for tensor in tensors}
    return devices.pop() if len(devices) == 1 else torch.device("cpu")


def space_of(inputs: Sequence[Tensor], mixup_alpha: float, cutmix_alpha: float) -> tuple[int, ...]:
    """Return the spatial shape that boxes are cut from. It is empty if CutMix takes no part."""
    space = next((tuple(batch.shape[2:]) for batch in inputs if math.prod(batch.shape[2:]) > 1), ())
    if not mixup_alpha and all(batch.ndim <= 2 for batch in inputs):
        raise ValueError(
            f"CutMix needs inputs of shape N×C×T, N×C×H×W or N×C×D×H×W, got {tuple(inputs[0].shape)}. "
            "Use MixUp for these (mixup_alpha above 0)."
        )
    return space if cutmix_alpha else ()


def draw(
    rng: np.random.Generator, count: int, space: tuple[int, ...], mixup_alpha: float, cutmix_alpha: float, p: float
) -> Plan:
    # A random rotation of the batch makes every other sample an equally likely partner, in sorted
    # batches too, and never the sample itself.
    shift = 1 + int(rng.random() * (count - 1)) if count > 1 else 0
    chance = rng.random(count)
    cut = chance < p * (0 if not space else 0.5 if mixup_alpha else 1)
    weights = None
    if mixup_alpha:
        weights = rng.beta(mixup_alpha, mixup_alpha, count) * ((chance < p) & ~cut)
    if not space:
        return Plan(space, Mixing(shift, weights), Mixing(shift, weights))
    boxes = _boxes(rng, rng.beta(cutmix_alpha, cutmix_alpha, count) * cut, space)
    shares = (boxes[1] - boxes[0]).prod(axis=0) / math.prod(space)
    return Plan(space, Mixing(shift, weights, boxes.T), Mixing(shift, shares if weights is None else shares + weights))


def _boxes(rng: np.random.Generator, volumes: Array, space: tuple[int, ...]) -> Array:
    """Return 2×D×N starts and stops. Boxes have the input's proportions, and are clipped at its edges."""
    lengths = np.array(space)[:, None]
    sides = volumes ** (1 / np.count_nonzero(lengths > 1))
    reach = (sides / 2 * lengths).astype(np.int64)
    places = rng.random(reach.shape)
    centres = (places * lengths).astype(np.int64)
    boxes = np.array([np.maximum(centres - reach, 0), np.minimum(centres + reach, lengths)])
    if min(space) >= _SHORT_AXIS:
        return boxes
    # Never all of the longest axis, or the sample would be its partner.
    most = np.where(lengths == lengths.max(), lengths - 1, lengths)
    extents = np.rint(sides * lengths).clip(1, most).astype(np.int64) * (volumes > 0)
    starts = (places * (lengths - extents + 1)).astype(np.int64)
    return np.where(lengths < _SHORT_AXIS, np.array([starts, starts + extents]), boxes)


class RandomMix(Transform):
    """Give each sample MixUp or CutMix, with equal chance. An alpha of 0 turns that one off.

    `p` is the chance that a sample is mixed at all. Inputs without spatial dimensions get MixUp alone.
    Of several inputs, the first spatial one sets the boxes; inputs of another shape are blended with the
    box's share, so that one label is right for all.
    """

    stage = "mix"
    batch_share = None  # type: ignore[assignment]
    mixup_alpha = Strength(scales=False)
    cutmix_alpha = Strength(scales=False)
    p = Strength(high=1)

    @checked
    def __init__(
        self,
        num_classes: PositiveCount | None,
        mixup_alpha: NonNegative = 0.2,
        cutmix_alpha: NonNegative = 1.0,
        p: Probability = 1.0,
    ) -> None:
        require_an_alpha(mixup_alpha, cutmix_alpha)
        self.num_classes = num_classes
        self.mixup_alpha = mixup_alpha
        self.cutmix_alpha = cutmix_alpha
        self.p = p

    def __call__[Inputs: Tensor | Sequence[Tensor]](
        self, x: Inputs, y: Tensor, *, normalize: Normalize | None = None
    ) -> tuple[Inputs, Tensor]:
        """Return the mixed inputs and N×K probabilities. Given `normalize`, apply it in the same pass."""
        inputs: Any = x if isinstance(x, list | tuple) else [x]
        scalings = [normalize.scaling(batch) if normalize else None for batch in inputs]
        name = type(self).__name__
        check_batch(name, inputs, y)
        targets = self._targets(y)
        space = space_of(inputs, self.mixup_alpha, self.cutmix_alpha)
        plan = draw(draws.generator(), len(targets), space, self.mixup_alpha, self.cutmix_alpha, self.p)
        plan = plan.on(shared_device([*inputs, targets]))
        mixed: Any = [plan.apply(name, batch, scaling) for batch, scaling in zip(inputs, scalings, strict=True)]
        if isinstance(x, tuple):
            mixed = tuple(mixed)
        return (mixed[0] if isinstance(x, Tensor) else mixed), plan.apply(name, targets)

    def _targets(self, y: Tensor) -> Tensor:
        if self.num_classes is not None:
            # A column of labels is one label for each sample, not a map of them.
            column = y.shape[1:] == (1,) and not y.is_floating_point()
            return soft_targets(y[:, 0] if column else y, self.num_classes)
        if y.is_floating_point() and y.ndim > 1:
            return y
        raise ArgumentError("num_classes", "is needed unless the targets are N×K probabilities.")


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
