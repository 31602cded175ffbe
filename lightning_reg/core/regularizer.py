"""The contract for a regulariser: the hooks that the keeper calls, and in what order."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from torch import Tensor
from torch.optim import Optimizer

from lightning_reg.core.strength import strengths_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from lightning_reg.engine.step import Step
    from lightning_reg.nn.overrides import Overrides

# Each hook is called on the regularisers in this order, and by their names within a phase.
Phase = Literal["mixing", "batch", "layers", "loss", "penalty", "projection", "moving_average", "final_average"]
PHASES = get_args(Phase)

# 1.0, or under a GradScaler with a fused optimizer a tensor that is 0 for a skipped step. Multiplying by it,
# instead of asking it, keeps the GPU from synchronising.
Applied = float | Tensor


@dataclass
class Change:
    """How the module's weights differ from when they were last looked at."""

    # Those of layers that were added, replaced or resized.
    fresh: set[str]
    # Those that had stood still, each with its value until now, or None if that is lost.
    earlier: dict[str, Tensor | None]
    # Whether parameters came, went or changed their shape.
    is_reshaped: bool


class Hooks:
    """What a regulariser can declare and override. `Regularizer` makes a Lightning callback of it."""

    phase: ClassVar[Phase] = "loss"
    # Its name under a recipe's `regularize`.
    entry: ClassVar[str | None] = None
    # Whether a second one in the same Trainer is a mistake.
    unique: ClassVar[bool] = True
    # Whether it reads or writes whole weights, which some strategies do not allow.
    touches_weights = False
    # Whether it runs the step again, for which the batch has to be copied first.
    repeats_step = False
    # Whether the weights from `best_weights` are the ones to deliver.
    restore_best = False

    def reset(self) -> None:
        """Forget an earlier fit. A checkpoint's state is loaded after this."""

    def attach(self, trainer: "Trainer", pl_module: "LightningModule", overrides: "Overrides") -> None:
        """Change the finished module through `overrides`, which are undone when the fit ends."""

    def begin(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Training is about to start, and all state is restored. Raise here if there is nothing to do."""

    def follow(self, change: Change) -> None:
        """It is known which weights train, or layers have been unfrozen, added, replaced or resized since."""

    def shape_targets(self, step: "Step") -> None:
        """Say in which form the step takes its labels. Unlike `before_batch`, this also applies to clean batches."""

    def before_batch(self, step: "Step") -> None:
        """`training_step` is about to run. To change what it gets, give `step.batch` a new value."""

    def after_forward(self, step: "Step") -> None:
        """`training_step` has run."""

    def loss(self, step: "Step") -> Tensor | None:
        """Return a term to add to the loss of `training_step`."""
        return None

    def after_step(self, optimizer: Optimizer, applied: Applied) -> None:
        """An optimizer has changed its weights."""

    def after_update(self, stepped: Mapping[int, Applied]) -> None:
        """These optimizers, by their place in the Trainer, have each made one step, and the projections are done."""

    def after_batch(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """A training batch is done."""

    def average(self) -> dict[str, Tensor] | None:
        """Return averaged weights to evaluate, if it has any yet. Those of the latest phase are taken."""
        return None

    def refines(self) -> bool:
        """Whether the live weights need `refine` too, and not only averaged ones."""
        return False

    def refine(self, live: Mapping[str, Tensor]) -> None:
        """Give the weights that the module now holds for evaluation the property that training enforces."""

    def best_weights(self) -> dict[str, Tensor] | None:
        """Return the weights to deliver, if it keeps any."""
        return None

    def delays_stopping(self) -> str | None:
        """Say what has to be so before patience may end the run, if anything."""
        return None

    def dropout_rates(self) -> Mapping[str, float]:
        """Return the dropout that it trained with, by layer. Our modules store it, for Monte Carlo dropout."""
        return {}

    def logged(self) -> dict[str, Any]:
        """Return the values to log under `reg/`: by default its strengths."""
        prefix = name_of(type(self))
        return {s.label or f"{prefix}_{name}": getattr(self, name) for name, s in strengths_of(type(self)).items()}


def name_of(kind: type) -> str:
    """Return the name by which recipes, studies and logs know a class."""
    return vars(kind).get("entry") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()
