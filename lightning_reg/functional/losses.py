"""The classification loss."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional as F

from lightning_reg.functional.targets import smooth, soft_targets

_OUTPUTS_AT_ONCE = 2**18


def in_parts(outputs: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some samples at a time, so that thousands of classes need little memory beside their outputs."""
    size = max(1, _OUTPUTS_AT_ONCE // max(1, outputs.shape[1:].numel()))
    return zip(outputs.split(size), targets.split(size), strict=True)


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
