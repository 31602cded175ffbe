"""torch's losses with smoothing and mixing. Each takes its original's arguments, with a `Target` for the labels.

A sample's class weight applies before smoothing. torch's own mix of the two favours a rare class for every sample.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.core.errors import InputError
from lightning_reg.core.task import Target
from lightning_reg.functional.targets import smooth

# From labels to each element's loss, and what it counts for in the mean.
_Parts = Callable[[Tensor], tuple[Tensor, Tensor]]


def refuse_second_smoothing(where: str, epsilon: float) -> None:
    if epsilon:
        raise InputError(
            f"Labels would be smoothed twice: by the LabelSmoothing callback, and by {epsilon} in {where}. "
            "Remove one of the two."
        )


def _reduced(parts: _Parts, target: Target, reduction: str) -> Tensor:
    losses, counts = parts(target.labels)
    if target.partners is not None and target.shares is not None:
        shares = target.shares.to(losses)
        losses, counts = (own.lerp(other, shares) for own, other in zip((losses, counts), parts(target.partners)))  # noqa: B905
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _sample_weights(labels: Tensor, weight: Tensor | None, ignore_index: int, like: Tensor) -> Tensor:
    counted = labels != ignore_index
    return (counted if weight is None else weight[labels.long() * counted] * counted).to(like)


def _cross_entropy(
    logits: Tensor, target: Target, weight: Tensor | None, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    if target.smoothing is not None:
        refuse_second_smoothing("F.cross_entropy", label_smoothing)
    epsilon = target.smoothing or label_smoothing
    # The user's own smoothing keeps torch's definition.
    ours, torchs = (weight, None) if target.smoothing else (None, weight)
    if target.labels.is_floating_point():
        probabilities = target.blended()
        if ours is not None:
            probabilities, epsilon = smooth((probabilities.movedim(1, -1) * ours).movedim(-1, 1), epsilon), 0.0
        return F.cross_entropy(logits, probabilities, torchs, reduction=reduction, label_smoothing=epsilon)
    loss = partial(F.cross_entropy, logits, weight=torchs, ignore_index=ignore_index, label_smoothing=epsilon)
    if ours is None and target.partners is None:
        return loss(target.labels, reduction=reduction)

    def parts(labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = loss(labels, reduction="none")
        counts = _sample_weights(labels, weight, ignore_index, losses)
        return losses if ours is None else losses * counts, counts

    return _reduced(parts, target, reduction)


def _nll_loss(
    log_probabilities: Tensor, target: Target, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    def parts(labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = F.nll_loss(log_probabilities, labels, ignore_index=ignore_index, reduction="none")
        if target.smoothing:
            losses = losses.lerp(-log_probabilities.mean(dim=1).to(losses), target.smoothing)
        counts = _sample_weights(labels, weight, ignore_index, losses)
        return losses * counts, counts

    return _reduced(parts, target, reduction)


def _binary(
    loss: Callable[..., Tensor], outputs: Tensor, target: Target, weight: Tensor | None, reduction: str, **more: Any
) -> Tensor:
    if not target.labels.is_floating_point():
        return loss(outputs, target.labels, weight, reduction=reduction, **more)  # for torch's own complaint
    labels = target.blended()
    if not target.smoothing:
        return loss(outputs, labels, weight, reduction=reduction, **more)
    if (pos_weight := more.get("pos_weight")) is not None:
        total = labels * pos_weight + (1 - labels)
        labels = labels * pos_weight / total.where(total != 0, 1)
        weight = total if weight is None else weight * total
    return loss(outputs, labels * (1 - target.smoothing) + target.smoothing / 2, weight, reduction=reduction)


def _distance(loss: Callable[..., Tensor], outputs: Tensor, target: Target, reduction: str, **more: Any) -> Tensor:
    def parts(labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = loss(outputs, labels, reduction="none", **more)
        weighs_the_mean = more.get("weight") is not None and loss is not F.huber_loss
        return losses, more["weight"].to(losses) if weighs_the_mean else torch.ones_like(losses)

    return _reduced(parts, target, reduction)


OVER_CLASSES: dict[Any, Callable[..., Tensor]] = {F.cross_entropy: _cross_entropy, F.nll_loss: _nll_loss}
BINARY = {loss: partial(_binary, loss) for loss in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)}
DISTANCES = {loss: partial(_distance, loss) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)}
LOSSES: dict[Any, Callable[..., Tensor]] = {**OVER_CLASSES, **BINARY, **DISTANCES}


def softened_loss(function: Any, outputs: Tensor, target: Target, arguments: dict[str, Any]) -> Tensor:
    """Return what `function`, one of `LOSSES`, gives with the target's smoothing and mixing."""
    arguments = dict(arguments)
    size_average, reduce = arguments.pop("size_average", None), arguments.pop("reduce", None)
    if size_average is not None or reduce is not None:
        arguments["reduction"] = torch.nn._reduction.legacy_get_string(size_average, reduce)
    return LOSSES[function](outputs, target, **arguments)
