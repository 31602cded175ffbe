"""Expected squared error as bias² + variance + noise."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Decomposition:
    """The terms add up to `error`. Where the noise is not known, it is part of `bias_squared`."""

    error: float
    bias_squared: float
    variance: float
    noise: float


def decompose(predictions: Tensor, targets: Tensor, noise: float = 0.0) -> Decomposition:
    """Split the error of R refitted models, from their `R×N×K` predictions of `N×K` targets.

    For classification give probabilities and one-hot labels: the error is then the Brier score.

    Args:
        noise: The variance of the targets around the truth, if that is known.
    """
    predictions, targets = predictions.cpu().double(), targets.cpu().double()
    error = float((predictions - targets).square().sum(dim=-1).mean())
    # The unbiased variance: the mean of a few models has some variance left, which is not bias.
    variance = float(predictions.var(dim=0).sum(dim=-1).mean())
    of_the_mean = float((predictions.mean(dim=0) - targets).square().sum(dim=-1).mean())
    return Decomposition(error, of_the_mean - variance / len(predictions) - noise, variance, noise)
