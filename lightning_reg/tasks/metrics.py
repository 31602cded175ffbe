"""The metrics that torchmetrics does not have."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_reg.functional.targets import IGNORE_INDEX


class Mean(Metric):
    """The mean over samples, from the means of batches. `MeanMetric` either hides NaN or drops the weights."""

    total: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(shape), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, mean: Tensor, count: Tensor | int) -> None:
        self.total += mean * count
        self.count += count

    def compute(self) -> Tensor:
        return self.total / self.count


class Perplexity(Mean):
    def compute(self) -> Tensor:
        return super().compute().exp()


class CalibratedLoss(Mean):
    """The loss at the best of a range of temperatures.

    Smoothing and mixing make a model less sure as it gets better, which the plain loss counts against it.
    """

    def __init__(self) -> None:
        super().__init__(shape=(17,))

    def update(self, logits: Tensor, labels: Tensor) -> None:  # type: ignore[override]
        factors = torch.linspace(-2, 2, len(self.total), device=logits.device).exp2()  # `logspace` has no MPS kernel
        self.count += (labels != IGNORE_INDEX).sum()
        labels = labels[..., None].expand(*labels.shape, len(factors))
        self.total += F.cross_entropy(logits[..., None] * factors, labels, reduction="none").flatten(0, -2).sum(dim=0)

    def compute(self) -> Tensor:
        return super().compute().min()


class BalancedAccuracy(Metric):
    """The mean recall of the classes that occur.

    torchmetrics' macro average also counts those that are only predicted, and builds a matrix of classes by classes.
    """

    higher_is_better = True
    hits: Tensor
    counts: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in ("hits", "counts"):
            self.add_state(name, torch.zeros(num_classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, labels: Tensor) -> None:
        predicted, labels = predicted.flatten(), labels.flatten()
        self.hits.index_add_(0, labels.clamp(min=0), (predicted == labels).long())
        self.counts.index_add_(0, labels.clamp(min=0), (labels != IGNORE_INDEX).long())

    def compute(self) -> Tensor:
        return (self.hits / self.counts).nanmean()
