"""Monte Carlo dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.core.errors import InputError
from lightning_reg.nn.dropout import find_dropout
from lightning_reg.nn.modes import evaluation_mode
from lightning_reg.nn.overrides import Overrides


@dataclass
class Uncertainty:
    """The mean and the standard deviation over the passes, and for probabilities the entropy of the mean, in nats."""

    mean: Tensor
    std: Tensor
    entropy: Tensor | None


@torch.no_grad()
def mc_dropout(
    module: nn.Module,
    x: Any,
    samples: int = 30,
    *,
    softmax: bool = True,
    rate: float | None = None,
    forward: Callable[[Any], Tensor] | None = None,
) -> Uncertainty:
    """Pass a batch `samples` times with only dropout active (Gal and Ghahramani, 2016). The module is not changed.

    Args:
        softmax: Whether the outputs are logits. False for regression.
        rate: Takes the place of the module's own rates, as after training with `DropoutSchedule`.
        forward: Called in place of the module.
    """
    if samples < 2:
        raise InputError(f"Monte Carlo dropout needs at least 2 samples, got {samples}.")
    sites = [site for site in find_dropout(module).values() if rate or site.rate]
    if not sites:
        raise InputError("The model has no dropout, so all passes would be the same. Train it with dropout.")
    with evaluation_mode(module), Overrides() as overrides:
        for site in sites:
            for layer in site.layers:
                layer.training = True
            overrides.callback(site.set, site.rate)
            site.set(rate or site.rate)
        for layer in module.modules():
            layer.training |= isinstance(layer, nn.TransformerEncoderLayer)  # its fast path skips all dropout
        outputs = ((forward or module)(x).float() for _ in range(samples))
        std, mean = torch.std_mean(torch.stack([y.softmax(dim=-1) if softmax else y for y in outputs]), dim=0)
    return Uncertainty(mean, std, torch.special.entr(mean).sum(dim=-1) if softmax else None)
