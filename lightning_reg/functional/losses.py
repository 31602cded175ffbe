"""The classification loss."""

from torch import Tensor
from torch.nn import functional as F

from lightning_reg.functional.targets import smooth, soft_targets


def cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
) -> Tensor:
    """Return the mean loss of hard or soft targets. Ignored labels do not count.

    A class's weight falls on that class's share of a sample, before smoothing. So labels and their one-hot
    rows give one loss, a mixed sample costs what its two parts cost, and smoothing favours no class.
    """
    logits = logits.float()
    weighted = soft_targets(targets, logits.shape[1])
    if class_weights is not None:
        weighted = (weighted.movedim(1, -1) * class_weights).movedim(-1, 1)
    total = F.cross_entropy(logits, smooth(weighted, smoothing), reduction="sum")
    return total / weighted.sum().clamp(min=1e-12)
