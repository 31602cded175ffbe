"""Finding every place where a module keeps a dropout rate, and making it act."""

import dis
import functools
import inspect
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from lightning_reg.nn.batch_norm import BatchNorm
from lightning_reg.nn.weights import plain_name

Dropout = nn.modules.dropout._DropoutNd

# As in attention_dropout, dropout_p, attn_drop and resid_pdrop. Dropping whole layers or paths is something else.
_RATE = re.compile(r"(\w+_)?p?drop(out)?(_(p|prob|rate|ratio))?|\w+_dropout_\w+|dropout_\w+")
_NO_RATE = re.compile(r"path|layer_?drop|block|connect|^drop_prob$")
_RATES_OF_DROPOUT_LAYERS = ("p", "drop_prob", "rate")


@dataclass(eq=False)
class DropoutSite:
    """A rate, and the layers whose mode decides whether it acts."""

    holder: Any  # a layer, or its configuration
    attribute: str
    layers: tuple[nn.Module, ...]

    @property
    def rate(self) -> float:
        return getattr(self.holder, self.attribute)

    def set(self, rate: float) -> None:
        vars(self.holder)[self.attribute] = rate  # `setattr` on a module is slow enough to show


def find_dropout(module: nn.Module) -> dict[str, DropoutSite]:
    """Return the rates of dropout layers, and those that layers keep as numbers, by name."""
    sites = {}
    parents = {child: layer for layer in module.modules() for child in layer.children()}
    for name, layer in module.named_modules():
        name = plain_name(name)
        if attribute := _rate_of_a_dropout_layer(layer):
            # Fused attention reads the rate of its dropout layer, and asks for its own mode.
            parent = parents.get(layer)
            asks = parent is not None and not isinstance(parent, BatchNorm) and "p" in _names_read_by(parent)
            sites[name] = DropoutSite(layer, attribute, (layer, parent) if parent is not None and asks else (layer,))
        elif isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
            if getattr(layer, "num_layers", 2) > 1:
                sites[name] = DropoutSite(layer, "dropout", (layer,))
        else:
            for prefix, holder in ((name, layer), (f"{name}.config", vars(layer).get("config"))):
                for attribute in _rates_kept_as_numbers(layer, holder):
                    sites[f"{prefix}.{attribute}".lstrip(".")] = DropoutSite(holder, attribute, (layer,))
    return sites


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1


def _rate_of_a_dropout_layer(layer: nn.Module) -> str | None:
    if isinstance(layer, Dropout):
        return "p"
    if "Dropout" in type(layer).__name__ and "Patch" not in type(layer).__name__:
        return next((name for name in _RATES_OF_DROPOUT_LAYERS if _is_rate(vars(layer).get(name))), None)
    return None


def _rates_kept_as_numbers(layer: Any, holder: Any) -> list[str]:
    """Return the rates that a layer reads from `holder`, which is itself or its configuration."""
    read = _names_read_by(layer) | {"drop_rate"} if holder is layer else _settings_read_by(layer.__class__)
    names = (name for name, value in getattr(holder, "__dict__", {}).items() if name in read and _is_rate(value))
    return [name for name in names if _RATE.fullmatch(name) and not _NO_RATE.search(name)]


def _names_read_by(layer: Any) -> frozenset[str]:
    """Return the attributes that a layer's methods use. A number that only its constructor uses no longer acts."""
    return _names_in_methods(layer.__class__)


@functools.cache
def _names_in_methods(kind: type) -> frozenset[str]:
    classes = (parent for parent in kind.__mro__ if not parent.__module__.startswith("torch.nn"))
    methods = (value for parent in classes for name, value in vars(parent).items() if name != "__init__")
    codes = (inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method))
    return frozenset(name for code in codes for name in code.co_names)


@functools.cache
def _settings_read_by(kind: type) -> frozenset[str]:
    """Return each `name` in a `config.name` of `forward`. Other methods only check the configuration."""
    if not inspect.isfunction(forward := inspect.unwrap(inspect.getattr_static(kind, "forward"))):
        return frozenset()
    steps = (step.argval for step in dis.get_instructions(forward) if step.opname == "LOAD_ATTR")
    return frozenset(name for owner, name in pairwise(steps) if owner == "config")
