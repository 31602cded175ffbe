"""An optimizer from the settings of one of our modules."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from lightning_reg.optim.groups import Groups, decay_groups, hidden_matrices, split_groups
from lightning_reg.optim.muon import Muon

OptimizerName = Literal["adamw", "sgd", "muon"]
_OPTIMIZERS: dict[str, Any] = {"adamw": AdamW, "sgd": SGD, "muon": Muon}


def parameter_groups(model: Any, num_outputs: int, settings: Mapping[str, Any], fused: bool) -> Groups:
    name, momentum, rate = settings["optimizer"], settings["momentum"], settings["lr"]
    own = {"momentum": momentum, "nesterov": momentum > 0} if name == "sgd" else {"betas": (momentum, 0.999)}
    groups = decay_groups(model, settings["weight_decay"], settings["decay_include"], settings["decay_exclude"])
    groups = [group | own | {"lr": rate, "fused": fused or None} for group in groups]
    if (share := settings["backbone_lr_share"]) < 1:
        head = model.get_classifier()
        in_head = set(nn.ModuleList(head if isinstance(head, tuple) else [head]).parameters())
        groups = split_groups(groups, set(model.parameters()) - in_head, {"lr": rate * share})
    if name == "muon":
        groups = split_groups(groups, hidden_matrices(model, num_outputs), {"orthogonal": True})
    return groups


def create_optimizer(name: OptimizerName, groups: Groups) -> Optimizer:
    return _OPTIMIZERS[name](groups, lr=groups[0]["lr"], fused=groups[0]["fused"])
