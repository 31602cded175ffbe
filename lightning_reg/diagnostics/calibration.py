"""Temperature scaling, and the figures behind a reliability diagram."""

import math

import torch
from torch import Tensor

from lightning_reg.functional.losses import cross_entropy, in_parts


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the divisor of the logits that gives held-out labels their highest likelihood (Guo et al., 2017)."""
    from scipy.optimize import minimize_scalar

    # As if one more sample might be wrong. Without that, a split with no error drives the temperature to 0.
    doubt = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        sums = (float(cross_entropy(z / temperature, y, doubt)) * len(y) for z, y in in_parts(logits, labels))
        return sum(sums) / len(labels)

    return math.exp(minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 1e-4}).x)


def reliability(
    logits: Tensor, labels: Tensor, bins: int = 10, temperature: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean confidence, the accuracy and the count in each bin of confidence that is not empty."""
    likeliest = [(part / temperature).softmax(dim=1).max(dim=1) for part, _ in in_parts(logits, labels)]
    confidence, predicted = (torch.cat(parts).cpu() for parts in zip(*likeliest, strict=True))
    place = (confidence * bins).long().clamp(0, bins - 1)
    counts = torch.bincount(place, minlength=bins)
    sums = [torch.bincount(place, values.double(), bins) for values in (confidence, predicted == labels.cpu())]
    used = counts > 0
    return sums[0][used] / counts[used], sums[1][used] / counts[used], counts[used]
