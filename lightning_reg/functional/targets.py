"""Class labels as probabilities, and back."""

import torch
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.core.task import Target

IGNORE_INDEX = -100  # torch's own label for "leave this one out"


def soft_targets(targets: Tensor, num_classes: int) -> Tensor:
    """Return `N×K` probabilities. Probabilities pass through, and an ignored label gives a row of zeros.

    Labels of shape `N×d1×…` give `N×K×d1×…`, the layout that `F.cross_entropy` takes.
    """
    if targets.is_floating_point():
        if targets.ndim < 2 or targets.shape[1] != num_classes:
            raise InputError(
                f"Float targets must be probabilities of shape N×{num_classes}, got {tuple(targets.shape)}. "
                "Pass class labels as integers."
            )
        return targets
    labels = targets.long().unsqueeze(1)
    counted = labels != IGNORE_INDEX
    labels = labels * counted
    # Reading a label on a GPU would stall the step; there scatter's own bounds check has to do.
    if labels.is_cpu and labels.numel():
        lowest, highest = map(int, labels.aminmax())
        if lowest < 0 or highest >= num_classes:
            raise InputError(
                f"Got the label {lowest if lowest < 0 else highest}, but num_classes={num_classes} "
                f"allows 0 to {num_classes - 1}."
            )
    rows = torch.zeros(len(targets), num_classes, *targets.shape[1:], device=targets.device)
    return rows.scatter_(1, labels, counted.to(rows.dtype))


def mixed_probabilities(target: Target, num_classes: int) -> Tensor:
    """Return `soft_targets` of a target, mixed but not yet smoothed."""
    own = soft_targets(target.labels, num_classes)
    if target.partners is None or target.shares is None:
        return own
    shares = target.shares if target.labels.is_floating_point() else target.shares.unsqueeze(1)
    return own.lerp(soft_targets(target.partners, num_classes), shares.to(own))


def smooth(probabilities: Tensor, epsilon: float) -> Tensor:
    """Return `(1 − ε)y + ε/K`. Each row keeps its total, so ignored rows stay zero."""
    return torch.lerp(probabilities, probabilities.mean(dim=1, keepdim=True), epsilon)


def hard_labels(targets: Tensor) -> Tensor:
    """Return the likeliest class of soft targets, for training accuracy. Integer labels pass through."""
    if not targets.is_floating_point():
        return targets
    weight, labels = targets.max(dim=1)
    return labels.masked_fill(weight == 0, IGNORE_INDEX)
