"""Telling the separate nets in a module apart: those that train, frozen ones, and copies of a trained one."""

from collections.abc import Collection, Iterator

from torch import nn

from lightning_reg.nn.weights import plain_name


def _named_parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the submodules that have weights and lie in no numbered block."""
    for name, part in module.named_modules():
        if name and not any(key.isdigit() for key in name.split(".")) and next(part.parameters(), None) is not None:
            yield plain_name(name), part


def _trains(part: nn.Module, trained: Collection[int]) -> bool:
    return any(id(parameter) in trained for parameter in part.parameters())


def frozen_layers(module: nn.Module, trained: Collection[int]) -> set[nn.Module]:
    """Return the layers of the nets in which nothing trains, such as a teacher or a feature extractor.

    A frozen layer between trained ones, as under LoRA, is no net of its own.

    Args:
        trained: The ids of the parameters that train.
    """
    found: set[nn.Module] = set()
    for name, part in _named_parts(module):
        if part not in found and not _trains(part, trained):
            has_blocks = any(isinstance(layer, nn.ModuleList | nn.Sequential) for layer in part.modules())
            if "." not in name or has_blocks:
                found.update(part.modules())
    return found


def twin_parameters(module: nn.Module, trained: Collection[int]) -> set[int]:
    """Return the ids of the parameters of nets that do not train, but are built like one that does."""

    def build(part: nn.Module) -> tuple[object, ...]:
        return tuple((plain_name(name), parameter.size()) for name, parameter in part.named_parameters())

    parts = [part for _, part in _named_parts(module)]
    learning = {build(part) for part in parts if all(id(parameter) in trained for parameter in part.parameters())}
    twins = (part for part in parts if not _trains(part, trained) and build(part) in learning)
    return {id(parameter) for part in twins for parameter in part.parameters()}
