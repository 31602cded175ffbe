"""The figure that a study goes by, and its direction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_reg.core.errors import InputError, suggest
from lightning_reg.core.metric_names import Mode, as_logged, mode_from_name, unknown_direction

# In a trial's scores: the directions that its task or its torchmetrics objects declare.
MODES = "modes"


@dataclass
class Criterion:
    """`metric` and `mode` are the user's. Without a metric, the first of `defaults` that the runs have is taken."""

    metric: str | None
    mode: Mode | None
    defaults: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.mode not in (None, "min", "max"):
            raise InputError(f"mode: should be 'min' or 'max', got {self.mode!r}.")
        if self.mode is not None and self.metric is None:
            raise InputError("mode: is the direction of `metric`. Name that too.")

    @property
    def may_lack_a_mode(self) -> bool:
        return self.metric is not None and self.mode is None and mode_from_name(self.metric) is None

    def name_in(self, scores: Mapping[str, Any]) -> str:
        names = [self.metric] if self.metric else self.defaults
        for name in names:
            if as_logged(name, scores):
                return name
        known = (name for name in scores if name != MODES and not name.endswith("samples"))
        raise InputError(f"metric: the runs have no {names[-1]!r}. {suggest(names[-1], known)}")

    def value_in(self, scores: Mapping[str, Any]) -> float:
        return float(scores[as_logged(self.name_in(scores), scores) or ""])

    def mode_in(self, scores: Mapping[str, Any]) -> Mode:
        name = self.name_in(scores)
        mode = self.mode or scores.get(MODES, {}).get(as_logged(name, scores)) or mode_from_name(name)
        if mode is None:
            raise unknown_direction(name)
        return mode

    def as_loss(self, scores: Mapping[str, Any]) -> float:
        return self.value_in(scores) * (1 if self.mode_in(scores) == "min" else -1)
