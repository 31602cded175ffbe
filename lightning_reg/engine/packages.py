"""Lightning under both of its names. `pytorch_lightning` is a second copy, whose classes are others."""

import sys
from enum import Enum
from operator import attrgetter
from types import ModuleType
from typing import Any, Self

import lightning.pytorch
from torch import Tensor

_OTHER_NAME = "pytorch_lightning"


def package_of(thing: Any) -> ModuleType:
    """Return the package that a module, a DataModule or a Trainer was written for."""
    roots = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return sys.modules[_OTHER_NAME] if _OTHER_NAME in roots and "lightning" not in roots else lightning.pytorch


def _in_use() -> list[ModuleType]:
    return list(filter(None, (lightning.pytorch, sys.modules.get(_OTHER_NAME))))


def classes(*paths: str) -> tuple[Any, ...]:
    """Return classes such as "callbacks.ModelCheckpoint" from each package in use, for `isinstance`."""
    return tuple(attrgetter(path)(package) for package in _in_use() for path in paths)


def averagers() -> tuple[Any, ...]:
    """Return Lightning's callbacks that average weights. 2.5 has only one of them."""
    modules, names = [package.callbacks for package in _in_use()], ("WeightAveraging", "StochasticWeightAveraging")
    return tuple(getattr(module, name) for module in modules for name in names if hasattr(module, name))


class Callback(lightning.pytorch.Callback):
    """A callback for the Trainers of both packages."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        join_other_package()
        return super().__new__(cls)


class Reason(Enum):
    """Lightning's `EarlyStoppingReason`, which 2.5 lacks. Checkpoints hold the numbers."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


def _reasons_of(package: ModuleType) -> Any:
    return getattr(package.callbacks.early_stopping, "EarlyStoppingReason", Reason)


def has_stopped(stopper: Any) -> bool:
    if hasattr(stopper, "stopping_reason"):
        return stopper.stopping_reason.name != "NOT_STOPPED"
    return stopper.stopped_epoch > 0  # all that the `EarlyStopping` of 2.5 tells


class LightningsEarlyStopping(lightning.pytorch.callbacks.EarlyStopping):
    """What the Trainers of both packages take for their `EarlyStopping`. It tells why it stopped, on 2.5 too."""

    _reasons = _reasons_of(lightning.pytorch)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._reasons = _reasons_of(package_of(trainer))

    @property
    def stopping_reason(self) -> Any:
        """As a member of the enum of the Trainer's package."""
        return self._reasons[self.reason.name]

    @stopping_reason.setter
    def stopping_reason(self, reason: Any) -> None:
        self.reason = Reason[reason.name]

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        stop, message = super()._evaluate_stopping_criteria(current)
        if stop:
            self.reason = self._reason_to_stop(current)
        return stop, message

    def _reason_to_stop(self, score: Tensor) -> Reason:
        if self.check_finite and not score.isfinite():
            return Reason.NON_FINITE_METRIC
        if self.stopping_threshold is not None and self.monitor_op(score, self.stopping_threshold):
            return Reason.STOPPING_THRESHOLD
        if self.divergence_threshold is not None and self.monitor_op(-score, -self.divergence_threshold):
            return Reason.DIVERGENCE_THRESHOLD
        return Reason.PATIENCE_EXHAUSTED

    def state_dict(self) -> dict[str, Any]:
        why = {"stopping_reason": self.reason.value, "stopping_reason_message": self.stopping_reason_message}
        return super().state_dict() | why

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.reason = Reason(state_dict.get("stopping_reason", Reason.NOT_STOPPED))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")


def join_other_package() -> None:
    """Add the other package's classes to the bases of ours, once the user has imported it.

    Importing it ourselves would slow every start, and would send Lightning's messages to its logger.
    """
    other = sys.modules.get(_OTHER_NAME)
    if other is None or issubclass(Callback, other.Callback):
        return
    Callback.__bases__ += (other.Callback,)
    # Without a constructor, since Lightning's own calls the next one with no arguments.
    stopping = type("EarlyStopping", (other.callbacks.EarlyStopping,), {"__init__": lambda self: None})
    LightningsEarlyStopping.__bases__ += (stopping,)


join_other_package()
