"""A policy's operations at each of its magnitudes, worked out once for each shape of image."""

from typing import NamedTuple

import numpy as np

from lightning_reg.augment.operations import Canvas, Operation, operation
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

    def __init__(self, scales: list[Scale], bins: int, canvas: Canvas) -> None:
        self._bins = bins
        edits: dict[str, Operation] = {}  # each with the parameters of all operations that share it
        kinds, slots = [], []
        for name, weakest, strongest, signed in scales:
            magnitudes = np.linspace(weakest, strongest, bins)
            found = operation(name, np.append(magnitudes, -magnitudes if signed else magnitudes), canvas)
            start = 0
            if found is not None:
                earlier = edits[found.edit].parameters if found.edit in edits else found.parameters[:0]
                edits[found.edit] = found._replace(parameters=np.concatenate([earlier, found.parameters]))
                start = len(earlier)
            kinds.append(0 if found is None else 1 + list(edits).index(found.edit))
            slots.append(start + np.arange(2 * bins))
        self._edits = list(edits.values())
        self._kinds, self._slots = np.repeat(kinds, 2 * bins), np.concatenate(slots)

    def steps(self, rng: np.random.Generator, operations: Array, bins: Array | int) -> list[Step]:
        """Plan the rounds×N `operations`, each at its bin and with a random sign."""
        steps = []
        for entries in (operations * 2 + (rng.random(operations.shape) < 0.5)) * self._bins + bins:
            kinds = self._kinds[entries]
            rows = kinds.argsort(kind="stable")
            slots = self._slots[entries[rows]]
            # Kind 0 changes nothing.
            start, *counts = np.bincount(kinds, minlength=1 + len(self._edits)).tolist()
            for (edit, parameters, fill), count in zip(self._edits, counts, strict=True):
                if count:
                    group = slice(start, start + count)
                    steps.append(Step(edit, rows[group], parameters.take(slots[group], axis=0), fill))
                    start += count
        return steps
