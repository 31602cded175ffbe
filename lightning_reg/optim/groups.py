"""Parameter groups for weight decay, for fine-tuning and for Muon."""

from collections.abc import Set
from typing import Any

from torch import Tensor, nn

from lightning_reg.nn.selection import Patterns, select_parameters

Groups = list[dict[str, Any]]


def decay_groups(module: nn.Module, weight_decay: float, include: Patterns = None, exclude: Patterns = None) -> Groups:
    """Return two groups for any optimizer: the weights that decay, and the exempt parameters."""
    decayed = list(select_parameters(module, include, exclude).values())
    taken = set(map(id, decayed))
    exempt = [parameter for parameter in module.parameters() if id(parameter) not in taken]
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def split_groups(groups: Groups, chosen: Set[Tensor], changes: dict[str, Any]) -> Groups:
    """Move the chosen parameters into groups of their own, with changed settings, behind the others."""
    halves = (
        group | own | {"params": [p for p in group["params"] if (p in chosen) == is_chosen]}
        for is_chosen, own in ((False, {}), (True, changes))
        for group in groups
    )
    return [group for group in halves if group["params"]]


def hidden_matrices(model: nn.Module, num_outputs: int) -> set[Tensor]:
    """Return the weights of linear layers, attention and ungrouped convolutions, but for the one that answers."""
    weights: list[Any] = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.modules.conv._ConvNd) and layer.groups == 1):
            weights.append(layer.weight)
        elif isinstance(layer, nn.MultiheadAttention):
            weights.append(layer.in_proj_weight)
    # A net may define its classifier ahead of its other layers.
    answering = [weight for weight in weights if weight is not None and len(weight) == num_outputs] or weights
    embeddings = (layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding))
    return set(weights) - {*answering[-1:], *embeddings}
