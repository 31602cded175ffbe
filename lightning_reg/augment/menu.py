"""A policy's operations at each of its magnitudes, worked out once for each shape of image."""

import functools
from typing import Any, NamedTuple

import numpy as np

from lightning_reg.augment.operations import Canvas, operation
from lightning_reg.augment.primitives.plans import Array, Step


class Scale(NamedTuple):
    """An operation's magnitudes, which run evenly over the bins."""

    name: str
    weakest: float = 0
    strongest: float = 0
    signed: bool = False


class Menu:
    """Entry `(operation × 2 + negative) × bins + bin` is one edit with its parameter.

    Drawing an operation, a sign and a bin then costs one index, and no arithmetic on matrices or tables.
    """

    def __init__(self, scales: tuple[Scale, ...], bins: int, canvas: Canvas) -> None:
        self._bins = bins
        self._entries: list[tuple[int, Any] | None] = []
        self._edits: list[tuple[str, tuple[Any, ...]]] = []
        for name, weakest, strongest, signed in scales:
            magnitudes = np.linspace(weakest, strongest, bins).round(9)  # whole pixels and levels stay whole
            found = operation(name, np.append(magnitudes, -magnitudes if signed else magnitudes), canvas)
            if found is None:
                self._entries += [None] * 2 * bins
                continue
            edit = (found.edit, found.options)
            if edit not in self._edits:
                self._edits.append(edit)
            self._entries += [(self._edits.index(edit), parameter) for parameter in found.parameters]

    def steps(self, rng: np.random.Generator, operations: Array, bins: Array | int) -> list[Step]:
        """Plan the rounds×N `operations`, each at its bin and with a random sign."""
        entries = (operations * 2 + (rng.random(operations.shape) < 0.5)) * self._bins + bins
        steps = []
        for chosen in entries.tolist():
            groups: list[tuple[list[int], list[Any]]] = [([], []) for _ in self._edits]
            for row, index in enumerate(chosen):
                if entry := self._entries[index]:
                    rows, parameters = groups[entry[0]]
                    rows.append(row)
                    parameters.append(entry[1])
            steps += [
                Step(edit, rows, parameters, options)
                for (edit, options), (rows, parameters) in zip(self._edits, groups, strict=True)
                if rows
            ]
        return steps


cached_menu = functools.lru_cache(maxsize=32)(Menu)
