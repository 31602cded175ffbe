"""Finding what a setting's own code says about the values to try."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Annotated, Any, get_args, get_origin

from annotated_types import Le, Lt

from lightning_reg.core.arguments import parameters_of
from lightning_reg.core.strength import Tried, strengths_of
from lightning_reg.models.create import BUNDLED
from lightning_reg.modules.base import LitModule
from lightning_reg.recipe import entries
from lightning_reg.recipe.build import is_import_path
from lightning_reg.recipe.recipe import OBJECT, Recipe


@dataclass
class Declared:
    tried: Tried | None = None
    limit: float = math.inf  # the values stay below it
    current: Any = None  # the recipe's value, or else the default


def declared(key: str, recipe: Recipe, module: Callable[..., Any] | None) -> Declared:
    """Read the `Strength` or the annotation behind a key. `module` makes the user's own, from `model`."""
    section, _, rest = key.partition(".")
    target: Any = None
    name, current = rest, recipe.get(key)
    if section == "optimizer" or rest == entries.WEIGHT_DECAY:
        target = LitModule
    elif section == "model":
        target = module or _net(str(recipe.get("model.name")))
    elif section == "regularize":
        entry, _, name = rest.partition(".")
        with recipe.blame(f"regularize.{entry}"):
            target = entries.entry_class(recipe, entry, None if module else recipe.get("data.kind", "image"))
        name = name or entries.only_strength(target) or ""
        if OBJECT in (arguments := entries.entry_arguments(recipe, entry, target)) and current is None:
            current = getattr(arguments[OBJECT], name, None)
    if isinstance(target, type) and (strength := strengths_of(target).get(name)):
        return Declared(strength.tried, min(strength.high, strength.below), current)
    parameters = {} if target is None else _parameters(target)
    if name not in parameters:
        return Declared(current=current)
    if current is None and type(parameters[name].default) in (int, float):
        current = parameters[name].default
    notes = list(_metadata(parameters[name].annotation))
    limits = [note.le if isinstance(note, Le) else note.lt for note in notes if isinstance(note, Le | Lt)]
    tried = next((note for note in reversed(notes) if isinstance(note, Tried)), None)
    return Declared(tried, min(limits, default=math.inf), current)  # type: ignore[arg-type, type-var]


def _net(name: str) -> Any:
    if name in BUNDLED:
        return resolve_name(BUNDLED[name])
    return entries.imported(name, "model.name") if is_import_path(name) else None


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    return parameters_of(target) if isinstance(target, type) else dict(inspect.signature(target).parameters)


def _metadata(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from annotation.__metadata__
    elif get_origin(annotation) is not tuple:
        for option in get_args(annotation):
            yield from _metadata(option)
