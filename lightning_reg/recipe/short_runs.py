"""A recipe's `short_runs` section: less noise for a run that is too short to gain from it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from lightning_reg.augment import RandomCrop, RandomHorizontalFlip, Transform
from lightning_reg.callbacks.dropping import DropoutSchedule, StochasticDepth
from lightning_reg.callbacks.soft_targets import Mix
from lightning_reg.core.arguments import PositiveCount, check_argument
from lightning_reg.core.errors import ArgumentError, suggest

_HAVE_A_STRENGTH = (Mix, DropoutSchedule, StochasticDepth, RandomCrop, RandomHorizontalFlip)


class ShortRuns:
    """Noise only slows a model that has not yet seen its data often enough to learn it by heart.

    Args:
        epochs: For entries under `regularize`, the shortest run that gets their full strength. One of half that
            length gets a quarter.
        entries: The recipe's entries, as built.
        known: The names that an entry may have.
    """

    def __init__(self, epochs: Mapping[str, Any], entries: Mapping[str, Any], known: set[str]) -> None:
        for name in epochs.keys() - known - entries.keys():
            raise ArgumentError(name, f"unknown regulariser. {suggest(name, known)}")
        self._entries = {name: entries[name] for name in epochs if name in entries and epochs[name] is not None}
        self._epochs = {name: _as_epochs(name, epochs[name]) for name in self._entries}
        self._shares: dict[str, float] = {}
        for name, entry in self._entries.items():
            if isinstance(entry, Transform) and entry.stage not in ("crop", "normalize", "mix"):
                # Already now, since a DataModule may copy its transforms before the length is known.
                entry.sits_out = partial(self._sits_out, name)  # type: ignore[method-assign]
            elif not isinstance(entry, _HAVE_A_STRENGTH):
                raise ArgumentError(name, "cannot be eased. Augmentation that keeps the size can, and dropping.")

    def plan_for(self, epochs: float) -> None:
        """Call it once, when the run's length is known."""
        self._shares = {name: (epochs / full) ** 2 for name, full in self._epochs.items() if epochs < full}
        for name, share in self._shares.items():
            _weaken(self._entries[name], share)

    def findings(self) -> dict[str, Any]:
        return {"eased": self._shares} if self._shares else {}

    def _sits_out(self, name: str) -> bool:
        return name in self._shares and float(torch.rand((), device="cpu")) >= self._shares[name]


def _as_epochs(name: str, epochs: PositiveCount) -> int:
    try:
        return check_argument(_as_epochs, "epochs", epochs)
    except ArgumentError as error:
        raise ArgumentError(name, f"is a number of epochs, and {error.problem}") from None


def _weaken(entry: Any, share: float) -> None:
    if isinstance(entry, RandomCrop):
        sides = entry.padding if isinstance(entry.padding, tuple) else (entry.padding or 0,)
        entry.padding, entry.pad_if_needed = tuple(round(side * share) for side in sides), True
    elif isinstance(entry, RandomHorizontalFlip):
        entry.p *= share
    elif isinstance(entry, Mix):
        entry.transform.p *= share
    elif isinstance(entry, DropoutSchedule | StochasticDepth):
        entry.rate *= share
