"""How much a model could fit. Each figure says whether it is exact, an estimate or a bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_reg.core.errors import InputError
from lightning_reg.functional.constraints import top_singular
from lightning_reg.nn import sharding
from lightning_reg.nn.selection import select_parameters


@dataclass(frozen=True)
class Capacity:
    name: str
    value: float
    kind: Literal["exact", "estimate", "bound"]
    standard_error: float | None = None

    def __str__(self) -> str:
        value = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:.3g}"
        spread = "" if self.standard_error is None else f" ± {self.standard_error:.2g}"
        return f"{self.name}: {value}{spread} ({self.kind})"


def parameter_count(module: nn.Module) -> Capacity:
    """Count the trainable values, tied ones once."""
    return Capacity("Parameters", sum(p.numel() for p in module.parameters() if p.requires_grad), "exact")


def vc_dimension(num_features: int, degree: int = 1) -> Capacity:
    """Of the signs of polynomials up to `degree`: their number of coefficients, n + 1 for linear classifiers."""
    return Capacity("VC dimension", math.comb(num_features + degree, degree), "exact")


def rademacher_complexity(fit: Callable[[Tensor], Tensor], count: int, draws: int = 5, seed: int = 0) -> Capacity:
    """Estimate how well a learner's outputs can follow random signs: 0 not at all, 1 perfectly.

    Training only approaches the best fit in the class, so this errs low.

    Args:
        fit: Trains a new model on `count` fixed inputs with these labels of ±1, and returns its outputs on those
            inputs. They are clipped to [−1, 1].
    """
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (draws, count), generator=generator) * 2.0 - 1
    fits = torch.stack([(fit(signs).detach().cpu().flatten().clamp(-1, 1) * signs).mean() for signs in labels])
    error = float(fits.std() / math.sqrt(draws)) if draws > 1 else None
    return Capacity("Empirical Rademacher complexity", float(fits.mean()), "estimate", error)


@torch.no_grad()
def spectral_bound(module: nn.Module, inputs: Tensor) -> Capacity:
    """Bound the Rademacher complexity of the nets whose layers have at most this one's norms.

    This is the covering-number bound of Bartlett, Foster and Telgarsky (2017) without its constants and
    logarithms: `‖X‖/n · Π σᵢ · (Σ (‖Wᵢᵀ‖₂,₁ / σᵢ)^⅔)^(3/2)`. It holds for a chain of linear layers and convolutions
    with 1-Lipschitz activations, and leaves out biases and normalisation. It is usually far above 1: use it to
    compare nets, not as a value.
    """
    product, ratios = 1.0, 0.0
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            matrix = layer.weight.flatten(1).cpu().double()
            largest = float(top_singular(matrix)[0])
            # Each input value takes part in as many patches as the kernel has places.
            product *= largest * math.sqrt(layer.weight[0, 0].numel())
            ratios += (float(matrix.norm(dim=1).sum()) / largest) ** (2 / 3) if largest else 0
    if not ratios and product:
        raise InputError("The spectral bound needs a net with linear layers or convolutions.")
    return Capacity(
        "Spectral complexity", float(inputs.cpu().double().norm()) / len(inputs) * product * ratios**1.5, "bound"
    )


@torch.no_grad()
def norm_and_sparsity(module: nn.Module) -> tuple[float, float]:
    """Return the L2 norm of the weights that train and can be regularised, and their share that is exactly zero."""
    weights = [weight.detach() for weight in select_parameters(module).values() if weight.requires_grad]
    squares = sum(float(sharding.whole(weight.abs().float().square().sum())) for weight in weights)
    zeros = sum(int(sharding.whole((weight == 0).sum())) for weight in weights)
    return math.sqrt(squares), zeros / max(1, sum(weight.numel() for weight in weights))
