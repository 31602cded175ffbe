"""Parameter groups for weight decay."""

from typing import Any

from torch import nn

from lightning_reg.nn.selection import Patterns, select_parameters


def decay_groups(
    module: nn.Module, weight_decay: float, include: Patterns = None, exclude: Patterns = None
) -> list[dict[str, Any]]:
    """Return two groups for any optimizer: the weights that decay, and the exempt parameters."""
    decayed = list(select_parameters(module, include, exclude).values())
    taken = set(map(id, decayed))
    exempt = [parameter for parameter in module.parameters() if id(parameter) not in taken]
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
