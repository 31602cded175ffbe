"""A recipe's `short_runs` section: less noise for a run that is too short to gain from it."""

from typing import Any

import torch

from lightning_reg.arguments import PositiveCount, checked
from lightning_reg.augment import Transform
from lightning_reg.callbacks.dropping import DropoutSchedule, StochasticDepth
from lightning_reg.callbacks.soft_targets import Mix
from lightning_reg.errors import ArgumentError, suggest


class ShortRuns:
    """Noise only slows a model that has not yet seen its data often enough to learn it by heart.

    Args:
        epochs: The shortest run that gets the full strength. One of half that length gets a quarter.
        ease: The entries under `regularize` that this applies to.
    """

    @checked
    def __init__(self, epochs: PositiveCount = 1, ease: tuple[str, ...] = ()) -> None:
        self.epochs, self.ease = epochs, ease
        self.share = 1.0
        self._entries: dict[str, Any] = {}

    def adopt(self, entries: dict[str, Any], known: set[str]) -> None:
        for name in set(self.ease) - known - entries.keys():
            raise ArgumentError("ease", f"unknown regulariser {name!r}. {suggest(name, known)}")
        self._entries = {name: entries[name] for name in self.ease if name in entries}
        for name, entry in self._entries.items():
            if isinstance(entry, Transform) and entry.stage not in ("crop", "normalize", "mix"):
                entry.sits_out = self._sits_out  # type: ignore[method-assign]
            elif not isinstance(entry, Mix | DropoutSchedule | StochasticDepth):
                raise ArgumentError("ease", f"{name} cannot be eased. Only noise can: not a crop, a flip or a penalty.")

    def plan_for(self, epochs: float) -> None:
        """Call it once, when the run's length is known."""
        self.share = min(1.0, epochs / self.epochs) ** 2
        for entry in self._entries.values():
            if isinstance(entry, Mix):
                entry.transform.p *= self.share
            elif not isinstance(entry, Transform):
                entry.rate *= self.share

    def findings(self) -> dict[str, Any]:
        return {"eased": list(self._entries), "eased_to": self.share} if self._entries and self.share < 1 else {}

    def _sits_out(self) -> bool:
        return self.share < 1 and float(torch.rand((), device="cpu")) >= self.share
