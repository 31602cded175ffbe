"""What EMA and SWA share: an average, a count, and their place in a checkpoint."""

from typing import Any

from lightning_reg.callbacks.base import Regularizer
from lightning_reg.nn.average import RunningAverage
from lightning_reg.nn.weights import Weights


class Averager(Regularizer):
    """Holds tensors and swaps nothing."""

    touches_weights = True

    def reset(self) -> None:
        self.count: Any = 0  # becomes a tensor on the device when `applied` is one
        self._running: RunningAverage | None = None
        self._stored: Weights | None = None

    def has_started(self) -> bool:
        return self.count > 0

    def running(self) -> RunningAverage:
        """Return the average, made on first use: only then is the module final and on its device."""
        if self._running is None:
            self._running = RunningAverage(self.keeper.owner.weights, self._stored)
            self._stored = None
        return self._running

    def average(self) -> Weights | None:
        return self.running().weights if self.has_started() else None

    def state_dict(self) -> dict[str, Any]:
        return {"count": int(self.count), "average": self._running.gather() if self._running else self._stored}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.count, self._stored, self._running = state_dict["count"], state_dict["average"], None
