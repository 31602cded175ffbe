"""Finding every place where a module keeps a dropout rate."""

from typing import NamedTuple

from torch import nn

from lightning_reg.nn.weights import plain_name

Dropout = nn.modules.dropout._DropoutNd


class DropoutSite(NamedTuple):
    layer: nn.Module
    attribute: str

    @property
    def rate(self) -> float:
        return getattr(self.layer, self.attribute)


def find_dropout(module: nn.Module) -> dict[str, DropoutSite]:
    """Return the rates of dropout layers, of attention, between recurrent layers, and timm's `drop_rate`."""
    sites = {}
    for name, layer in module.named_modules():
        name = plain_name(name)
        if isinstance(layer, Dropout):
            sites[name] = DropoutSite(layer, "p")
        elif isinstance(layer, nn.MultiheadAttention) or (isinstance(layer, nn.RNNBase) and layer.num_layers > 1):
            sites[name] = DropoutSite(layer, "dropout")
        elif isinstance(vars(layer).get("drop_rate"), int | float):
            sites[f"{name}.drop_rate".lstrip(".")] = DropoutSite(layer, "drop_rate")
    return sites
