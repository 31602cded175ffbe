"""The values to try for a setting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lightning_reg.core.errors import InputError
from lightning_reg.recipe.recipe import Recipe, nested, parse_override

Over = str | Sequence[str] | Mapping[str, Sequence[Any] | None]
Scale = Literal["log", "linear", "window", "choice"]

_RATES = ("p", "rate", "dropout", "drop_rate", "drop_path_rate", "epsilon", "label_smoothing", "warmup")
# By the last part of a key. Any other number is a strength, on a factor-of-ten grid.
_GRIDS: dict[str, tuple[Scale, list[Any]]] = {
    **dict.fromkeys(_RATES, ("linear", [0.0, 0.1, 0.2, 0.3, 0.4, 0.5])),
    "decay": ("window", [0.9, 0.99, 0.999, 0.9999]),
    "momentum": ("window", [0.5, 0.9, 0.99]),
    "start": ("linear", [0.25, 0.5, 0.75]),
    "until": ("linear", [0.0, 0.2, 0.4, 0.6, 0.8]),
    "lr": ("log", [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]),
    "radius": ("log", [0.1, 1.0, 10.0]),
    "magnitude": ("linear", [3, 6, 9, 12, 15]),
}
_COUNTS = ("num_ops", "padding", "degree", "depth", "freq_masks", "time_masks", "top_k")
_STRENGTHS = [10.0**power for power in range(-5, 2)]
# A regulariser is refused at a strength of 0, so there 0 stands for leaving it out.
_OFF_AT_ZERO = ("p", "rate", "epsilon", "std", "rho", "until")


@dataclass
class Grid:
    key: str
    scale: Scale
    values: list[Any]
    is_users: bool = False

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
        highest = 1 if self.key.rpartition(".")[2] in (*_RATES, "start", "until") else math.inf
        return further if self.is_whole <= further < highest and further not in values else None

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
        entry, _, name = key.rpartition(".")
        is_off = value == 0 and name in _OFF_AT_ZERO and entry.startswith("regularize.")
        recipe = recipe.merged(nested(entry, False) if is_off else nested(key, value), "--over")
    return recipe


def grids_for(over: Over, recipe: Recipe) -> list[Grid]:
    """Take keys, `KEY=a,b,c` strings, or a mapping from keys to their values."""
    if not isinstance(over, Mapping):
        pairs = (item.partition("=") for item in ([over] if isinstance(over, str) else over))
        over = {key: parse_override(f"values=[{text}]")["values"] if text else None for key, _, text in pairs}
    return [_grid(key, values, recipe) for key, values in over.items()]


def _grid(key: str, values: Sequence[Any] | None, recipe: Recipe) -> Grid:
    name, current = key.rpartition(".")[2], recipe.get(key)
    if values is not None:
        values = [value.item() if hasattr(value, "item") else value for value in values]
        if not all(type(value) in (int, float) for value in values):
            return Grid(key, "choice", values, is_users=True)
        spans_decades = min(values) > 0 and max(values) >= 20 * min(values)
        is_window = name == "decay" and max(values) < 1
        return Grid(
            key, "window" if is_window else "log" if spans_decades else "linear", sorted(set(values)), is_users=True
        )
    if name in _GRIDS:
        return Grid(key, _GRIDS[name][0], list(_GRIDS[name][1]))
    if name in _COUNTS:
        return Grid(key, "linear", list(range(1, 7)))
    if type(current) is int and name not in ("weight_decay", "l1", "l2") and not name.endswith("alpha"):
        return Grid(key, "log", sorted({max(1, round(current * factor)) for factor in (0.25, 0.5, 1, 2, 4)}))
    if current is not None and type(current) not in (int, float):
        raise InputError(f"{key}: is not a number. Name a number inside it, or give its values: --over {key}=a,b,c.")
    return Grid(key, "log", list(_STRENGTHS))
