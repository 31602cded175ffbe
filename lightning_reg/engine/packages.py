"""Lightning under both of its names. `pytorch_lightning` is a second copy, whose classes are others."""

import sys
from operator import attrgetter
from types import ModuleType
from typing import Any, Self

import lightning.pytorch
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

_OTHER_NAME = "pytorch_lightning"


def package_of(thing: Any) -> ModuleType:
    """Return the package that a module, a DataModule or a Trainer was written for."""
    roots = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return sys.modules[_OTHER_NAME] if _OTHER_NAME in roots and "lightning" not in roots else lightning.pytorch


def classes(*paths: str) -> tuple[Any, ...]:
    """Return classes such as "callbacks.ModelCheckpoint" from each package in use, for `isinstance`."""
    packages = filter(None, (lightning.pytorch, sys.modules.get(_OTHER_NAME)))
    return tuple(attrgetter(path)(package) for package in packages for path in paths)


class Callback(lightning.pytorch.Callback):
    """A callback for the Trainers of both packages."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        join_other_package()
        return super().__new__(cls)


class LightningsEarlyStopping(lightning.pytorch.callbacks.EarlyStopping):
    """What the Trainers of both packages take for their `EarlyStopping`."""

    _reasons: Any = EarlyStoppingReason

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._reasons = package_of(trainer).callbacks.early_stopping.EarlyStoppingReason

    @property
    def stopping_reason(self) -> Any:
        """As a member of the enum of the Trainer's package."""
        return self._reasons[self.reason.name]

    @stopping_reason.setter
    def stopping_reason(self, reason: Any) -> None:
        self.reason = EarlyStoppingReason[reason.name]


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
