"""The values to try for a setting."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_reg.core.errors import InputError
from lightning_reg.core.strength import DECADES, Tried
from lightning_reg.recipe.recipe import Recipe, nested, parse_override
from lightning_reg.studies.declarations import Declared, declared

Over = str | Sequence[str] | Mapping[str, Sequence[Any] | None]
Scale = Literal["log", "linear", "window", "choice"]


@dataclass
class Grid:
    key: str
    scale: Scale
    values: list[Any]
    is_users: bool = False
    limit: float = field(default=math.inf, repr=False)  # the repr names a stored search

    def _place(self, value: float) -> float:
        return math.log10(value) if self.scale == "log" else -math.log10(1 - value) if self.scale == "window" else value

    def _value(self, place: float) -> Any:
        value = 10**place if self.scale == "log" else 1 - 10**-place if self.scale == "window" else place
        return round(value) if self.is_whole else round(value, 6) if self.scale == "window" else float(f"{value:.3g}")

    @property
    def is_whole(self) -> bool:
        return all(isinstance(value, int) for value in self.values)

    def is_edge(self, value: Any) -> bool:
        """Whether better values may lie past this one."""
        return self.scale != "choice" and value in (min(self.values), max(self.values)) and value > 0

    def beyond(self, value: Any) -> Any | None:
        """Return the next value past an end of the grid, if `value` is at one and the setting allows it."""
        values = sorted(self.values)
        if len(values) < 2 or not self.is_edge(value):
            return None
        further = self._value(2 * self._place(value) - self._place(values[1] if value == values[0] else values[-2]))
        return further if self.is_whole <= further < self.limit and further not in values else None

    def around(self, value: Any) -> list[Any]:
        """Return the values halfway to each neighbour."""
        if self.scale == "choice":
            return []
        values = sorted(self.values)
        neighbours = values[max(0, values.index(value) - 1) : values.index(value) + 2]
        halfway = {self._value((self._place(value) + self._place(other)) / 2) for other in neighbours if other != value}
        return sorted(halfway - set(values))

    def suggest(self, trial: Any) -> Any:
        """Have Optuna choose: among the user's values, or anywhere in the grid's range."""
        if self.is_users:
            return self.values[trial.suggest_categorical(self.key, range(len(self.values)))]
        return self._value(trial.suggest_float(self.key, self._place(min(self.values)), self._place(max(self.values))))


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    for key, value in values.items():
        recipe = recipe.merged(nested(key, value), "--over")
    return recipe


def grids_for(over: Over, recipe: Recipe, module: Callable[..., Any] | None = None) -> list[Grid]:
    """Take keys, `KEY=a,b,c` strings, or a mapping from keys to their values."""
    if not isinstance(over, Mapping):
        pairs = (item.partition("=") for item in ([over] if isinstance(over, str) else over))
        over = {key: parse_override(f"values=[{text}]")["values"] if text else None for key, _, text in pairs}
    return [_grid(key, values, declared(key, recipe, module)) for key, values in over.items()]


def _grid(key: str, values: Sequence[Any] | None, setting: Declared) -> Grid:
    if values is None:
        tried = setting.tried or _around(key, setting.current)
        return Grid(key, tried.scale, list(tried.values), limit=setting.limit)
    values = [value.item() if hasattr(value, "item") else value for value in values]
    if not all(type(value) in (int, float) for value in values):
        return Grid(key, "choice", values, is_users=True)
    scale: Scale = "log" if min(values) > 0 and max(values) >= 20 * min(values) else "linear"
    if setting.tried and setting.tried.scale == "window" and max(values) < 1:
        scale = "window"
    return Grid(key, scale, sorted(set(values)), is_users=True)


def _around(key: str, current: Any) -> Tried:
    """Go by the present value of a setting that declares nothing, such as an argument of a user's module."""
    if current is not None and type(current) not in (int, float):
        raise InputError(f"{key}: is not a number. Name a number inside it, or give its values: --over {key}=a,b,c.")
    if current and type(current) is int:
        return Tried("log", tuple(sorted({max(1, round(current * factor)) for factor in (0.25, 0.5, 1, 2, 4)})))
    if current and 0.9 <= current < 1:
        return Tried("window", (0.5, 0.9, 0.99, 0.999))
    if current and 0.05 <= current < 0.9:
        return Tried("linear", (0.01, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7))
    return DECADES
