"""A recipe's `short_runs` section: less noise for a run that is too short to gain from it."""

from collections.abc import Mapping
from typing import Any

from lightning_reg.core.arguments import PositiveCount, check_argument
from lightning_reg.core.errors import ArgumentError, suggest
from lightning_reg.core.strength import can_be_scaled, levels_of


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
            if not can_be_scaled(entry):
                raise ArgumentError(name, "cannot be eased. It has no strength that a share can be taken of.")

    def plan_for(self, epochs: float) -> None:
        """Call it once, when the run's length is known."""
        self._shares = {name: (epochs / full) ** 2 for name, full in self._epochs.items() if epochs < full}
        for name, share in self._shares.items():
            levels_of(self._entries[name]).eased = share

    def findings(self) -> dict[str, Any]:
        return {"eased": self._shares} if self._shares else {}


def _as_epochs(name: str, epochs: PositiveCount) -> int:
    try:
        return check_argument(_as_epochs, "epochs", epochs)
    except ArgumentError as error:
        raise ArgumentError(name, f"is a number of epochs, and {error.problem}") from None
