"""How strongly a regulariser or a transform acts. Schedules, tuning, logging and resuming all go through this."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, overload

from lightning_reg.core.errors import ArgumentError


@dataclass(frozen=True)
class Tried:
    """The values that `tune` starts with. A "window" is spaced evenly in the logarithm of `1 − value`."""

    scale: Literal["log", "linear", "window"]
    values: tuple[float, ...]


DECADES = Tried("log", tuple(10.0**power for power in range(-5, 2)))
SHARES = Tried("linear", (0.0, 0.1, 0.2, 0.3, 0.4, 0.5))


@dataclass
class Levels:
    """The strengths of one object. Its shallow copies share them."""

    given: dict[str, float] = field(default_factory=dict)  # as first set
    full: dict[str, float] = field(default_factory=dict)
    # Shares of the way from off to full: one for the whole run, and one from the schedule.
    eased: float = 1.0
    scheduled: float = 1.0

    def settle(self) -> "Levels":
        """Training starts, so from now on a value that is set is a change, even to a default."""
        self.given = self.full | self.given
        return self

    def changes(self) -> dict[str, list[float]]:
        """Return the first and the present value of each strength that was set again, for a checkpoint."""
        return {name: [given, self.full[name]] for name, given in self.given.items() if self.full[name] != given}

    def redo(self, changes: Mapping[str, list[float]]) -> None:
        """Repeat a checkpoint's `changes`. A strength that is given another value now keeps it."""
        for name, (given, value) in changes.items():
            if self.full.get(name) == given:
                self.given[name], self.full[name] = given, value


class Strength:
    """Declares a number that says how strongly a regulariser acts.

    Reading the attribute gives the value that applies now, with the schedule taken into account. Setting it takes
    effect at its next use, and is kept in checkpoints.

    Example:
        >>> class Anchor(Regularizer):
        ...     weight = Strength(0.01)
        >>> Anchor(weight=0.1, schedule="ramp_up")

    Args:
        default: The value where none is given.
        off: The value at which it does nothing, or None if there is no such value.
        low: The lowest value.
        high: The highest value.
        below: An upper limit that is itself not allowed.
        scales: Whether schedules and a recipe's `short_runs` move it towards `off`.
        tried: The values for `tune`. By default 0 to 0.5 if it cannot pass 1, and else factors of ten.
        label: Its name under `reg/` in the logs. By default it is made from the class's name and its own.
    """

    def __init__(
        self,
        default: float | None = None,
        *,
        off: float | None = 0.0,
        low: float = 0.0,
        high: float = math.inf,
        below: float = math.inf,
        scales: bool = True,
        tried: Tried | None = None,
        label: str | None = None,
    ) -> None:
        self.default, self.off, self.low, self.high, self.below = default, off, low, high, below
        self.scales, self.label = scales and off is not None, label
        if tried is None and min(high, below) <= 1:
            tried = SHARES
        elif tried is None and default:
            tried = Tried("log", tuple(float(f"{default * 10.0**power:.3g}") for power in range(-2, 3)))
        tried = tried or DECADES
        self.tried = Tried(tried.scale, tuple(filter(self.allows, tried.values)))

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def allows(self, value: float) -> bool:
        return self.low <= value <= self.high and value < self.below

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> float: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        levels = levels_of(instance)
        full = levels.full.get(self.name, self.default)
        if full is None:
            raise ArgumentError(self.name, f"is needed by {owner.__name__}.")
        share = levels.eased * levels.scheduled
        if share == 1 or not self.scales or self.off is None:
            return full
        return self.off + share * (full - self.off)

    def __set__(self, instance: object, value: float) -> None:
        if isinstance(value, bool) or not hasattr(value, "__float__"):
            raise ArgumentError(self.name, f"should be a number, got {value!r}.")
        if not self.allows(float(value)):
            upper = f"at most {self.high:g}" if self.high < self.below else f"less than {self.below:g}"
            raise ArgumentError(self.name, f"should be at least {self.low:g} and {upper}, got {value}.")
        levels = levels_of(instance)
        levels.full[self.name] = value if isinstance(value, int) else float(value)
        levels.given.setdefault(self.name, levels.full[self.name])


def levels_of(owner: Any) -> Levels:
    attributes = vars(owner)
    if "_levels" not in attributes:
        defaults = {name: s.default for name, s in strengths_of(type(owner)).items() if s.default is not None}
        attributes["_levels"] = Levels(full=defaults)
    return attributes["_levels"]


def copy_sharing_levels(owner: Any) -> Any:
    """Return a shallow copy that follows the strengths of the original."""
    if strengths_of(type(owner)):
        levels_of(owner)
    return copy.copy(owner)


def strengths_of(kind: type) -> dict[str, Strength]:
    members = {name: value for parent in reversed(kind.__mro__) for name, value in vars(parent).items()}
    return {name: value for name, value in members.items() if isinstance(value, Strength)}


def can_be_scaled(owner: Any) -> bool:
    return any(strength.scales for strength in strengths_of(type(owner)).values())


def switches_off(kind: type, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    """Whether the `given` arguments leave a class nothing to do.

    They do when all its strengths that scale are off, or all the others: `Mix` needs `p`, and one of its alphas.
    """
    values = {**defaults, **given}
    for scales in (True, False):
        offs = {name: s.off for name, s in strengths_of(kind).items() if s.scales == scales and s.off is not None}
        if offs.keys() & given.keys() and all(values.get(name) == off for name, off in offs.items()):
            return True
    return False
