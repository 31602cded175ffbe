"""The one way of choosing parameters and layers, for decay, penalties, constraints and dropout."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lightning_reg.core.errors import ArgumentError, suggest
from lightning_reg.nn.weights import plain_name

Patterns = str | Sequence[str] | None


def matching(names: Collection[str], patterns: str | Sequence[str], argument: str) -> set[str]:
    """Return the names that match a glob pattern or lie inside a match. Each pattern must find something."""
    found: set[str] = set()
    for pattern in listed(patterns):
        matches = {name for name in names if _matches(name, pattern)}
        if not matches:
            raise ArgumentError(argument, f"{pattern!r} matches nothing. {suggest(pattern, names)}")
        found |= matches
    return found


def chosen_names(names: Collection[str], include: Patterns, exclude: Patterns) -> set[str]:
    chosen = set(names) if include is None else matching(names, include, "include")
    return chosen - matching(names, exclude or (), "exclude")


def select_parameters(module: nn.Module, include: Patterns = None, exclude: Patterns = None) -> dict[str, nn.Parameter]:
    """Return the weights to regularise by name, tied ones once.

    Biases, normalisation parameters and whatever a submodule lists in `no_weight_decay()` are exempt, unless
    `include` gives their exact name. `include` narrows the choice and `exclude` removes from it.
    """
    parameters = {plain_name(name): value for name, value in module.named_parameters(remove_duplicate=False)}
    names = set(parameters) if include is None else matching(parameters, include, "include")
    left_out = set(_exempt_names(module)) - set(listed(include)) | matching(parameters, exclude or (), "exclude")
    taken = {id(parameters[name]) for name in left_out}
    chosen = {}
    for name, parameter in parameters.items():
        if name in names and id(parameter) not in taken:
            taken.add(id(parameter))
            chosen[name] = parameter
    return chosen


def select_layers(module: nn.Module, wanted: Any, argument: str) -> list[nn.Module]:
    """Return the outermost layers that are given, are of a given class, or match a pattern, in order."""
    layers = {plain_name(name): layer for name, layer in module.named_modules() if name}
    names = set()
    for entry in [wanted] if isinstance(wanted, str | type) else wanted:
        if isinstance(entry, str):
            names |= matching(layers, entry, argument)
        elif found := {name for name, layer in layers.items() if layer is entry or _is_instance(layer, entry)}:
            names |= found
        else:
            label = (entry if isinstance(entry, type) else type(entry)).__name__
            raise ArgumentError(argument, f"the {label} is not part of the module.")
    outermost = (name for name in layers if name in names and not any(name.startswith(f"{n}.") for n in names))
    return [layer for name in outermost for layer in _unpacked(layers[name])]


def _is_instance(layer: nn.Module, kind: Any) -> bool:
    return isinstance(kind, type) and isinstance(layer, kind)


def _unpacked(layer: nn.Module) -> Iterable[nn.Module]:
    return layer.children() if isinstance(layer, nn.ModuleList | nn.ModuleDict) else [layer]  # never called


def _exempt_names(module: nn.Module) -> Iterable[str]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        declared = owner.no_weight_decay() if hasattr(owner, "no_weight_decay") else ()
        normalises = isinstance(owner, nn.LayerNorm | nn.RMSNorm | nn.modules.batchnorm._NormBase)
        for name, parameter in owner.named_parameters(recurse=bool(declared), remove_duplicate=False):
            is_vector = not nn.parameter.is_lazy(parameter) and parameter.ndim <= 1
            is_declared = any(_matches(plain_name(name), pattern) for pattern in declared)
            if normalises or is_vector or is_declared or "bias" in name.rpartition(".")[2].split("_"):
                yield plain_name(f"{prefix}.{name}" if prefix else name)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def listed(patterns: Patterns) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns or ()
