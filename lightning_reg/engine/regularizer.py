"""The base class of every regulariser, ours and users' own."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_reg.core.arguments import check_argument, check_names
from lightning_reg.core.errors import InputError, suggest
from lightning_reg.core.regularizer import PHASES, Hooks
from lightning_reg.core.strength import strengths_of
from lightning_reg.engine.keeper import Keeper
from lightning_reg.engine.packages import Callback, join_other_package
from lightning_reg.functional.schedules import Schedule


class Regularizer(Hooks, Callback):
    """A callback that combines with all the others, in any order, and can be scheduled, tuned and ablated.

    Declare its numbers as `Strength`, and override `loss` to add a term. Lightning's own hooks work as usual.

    Example:
        >>> class ConfidencePenalty(Regularizer):
        ...     weight = Strength(0.1)
        ...
        ...     def loss(self, step):
        ...         log_p = step.outputs.log_softmax(dim=1)
        ...         return self.weight * (log_p.exp() * log_p).sum(dim=1).mean()

    Args:
        schedule: "constant", "ramp_up", "ramp_down", or a function from the run's progress to a share of the strengths.
        **strengths: A value for any of the class's strengths.
    """

    keeper: Keeper
    schedule: Schedule = "constant"

    def __init__(self, *, schedule: Schedule = "constant", **strengths: float) -> None:
        check_names(None, strengths, [*strengths_of(type(self)), "schedule"])
        self.schedule = check_argument(Regularizer.__init__, "schedule", schedule)
        for name, value in strengths.items():
            setattr(self, name, value)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.phase not in PHASES:
            raise InputError(f"{cls.__name__}.phase: there is no phase {cls.phase!r}. {suggest(cls.phase, PHASES)}")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        join_other_package()
        super().setup(trainer, pl_module, stage)
        self.keeper = Keeper.join(trainer, pl_module, stage)
        if stage == "fit":
            self.reset()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning gives each callback the `log` of the module that it last trained.
        return {name: value for name, value in vars(self).items() if name not in ("keeper", "log", "log_dict")}
