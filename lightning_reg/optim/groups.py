"""Parameter groups for weight decay and for fine-tuning."""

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


def slow_backbone(groups: list[dict[str, Any]], head: Any, share: float) -> list[dict[str, Any]]:
    """Split each group in two, and give what is not in `head` (a module, or several) a share of its rate."""
    in_head = set(nn.ModuleList(head if isinstance(head, tuple) else [head]).parameters())
    halves = (
        group | {"params": [p for p in group["params"] if (p in in_head) == is_head], "lr": group["lr"] * factor}
        for is_head, factor in ((True, 1.0), (False, share))
        for group in groups
    )
    return [group for group in halves if group["params"]]
