"""What the callbacks share: the hooks that the keeper calls in a declared order."""

import math
import warnings
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from lightning_reg.core.errors import InputError, RegularizationWarning
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.weights import Weights

if TYPE_CHECKING:
    from lightning_reg.engine.keeper import Keeper

C = TypeVar("C")

# 1.0, or under a GradScaler with a fused optimizer a tensor that is 0 for a skipped step. Multiplying by it,
# instead of asking it, keeps the GPU from synchronising.
Applied = float | Tensor


class Regularizer(Callback):
    """A callback that acts through its Trainer's `Keeper`, so that its place in the list never matters."""

    # The keeper calls the lowest first: batch, layers, penalty, projections, averaging.
    order: ClassVar[int] = 0
    # Whether it reads or writes whole weights, which some strategies do not allow.
    touches_weights = False
    # Whether a second one in the same Trainer is a mistake.
    unique: ClassVar[bool] = True

    keeper: "Keeper"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from lightning_reg.engine.keeper import Keeper

        super().setup(trainer, pl_module, stage)
        self.keeper = Keeper.of(trainer, pl_module, stage)
        if stage == TrainerFn.FITTING:
            self.reset()

    def reset(self) -> None:
        """Forget an earlier fit. A checkpoint's state is loaded after this."""

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        """Change the finished module through `overrides`, which are undone when the fit ends."""

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Training is about to start, and all state is restored. Raise here if there is nothing to do."""

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        """A training batch is on its device."""

    def soften(self, batch: Any) -> None:
        """Give a batch's targets the form that `before_batch` does, without drawing anything."""

    def after_step(self, optimizer: Optimizer, applied: Applied) -> None:
        """An optimizer has changed its weights."""

    def after_update(self, applied: Applied) -> None:
        """All the optimizers that step on this batch have done so."""

    def after_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A training batch is done."""

    def average(self) -> Weights | None:
        """Return the averaged weights, if this callback has any yet. The highest `order` is evaluated."""
        return None

    def awaited(self) -> str | None:
        """Say what has to be so before patience may end the run, if anything."""
        return None

    def refines(self) -> bool:
        """Whether the live weights need `refine` too, and not only averaged ones."""
        return False

    def refine(self, live: Weights) -> None:
        """Give the weights that the module now holds for evaluation the property that training enforces."""

    def strength(self) -> dict[str, float | Tensor]:
        """Return the values to log under `reg/`."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "keeper"}


def callbacks_of(trainer: Any, kind: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def warn(trainer: Trainer, message: str) -> None:
    """Warn from the first process only."""
    if trainer.is_global_zero:
        warnings.warn(message, RegularizationWarning, stacklevel=2)


def total_steps(trainer: Trainer) -> float:
    """Return the length of the run in optimizer steps, which is infinite when it is not known."""
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def require_length(trainer: Trainer, what: str) -> None:
    if trainer.max_steps <= 0 and (trainer.max_epochs or 0) <= 0:
        raise InputError(f"{what} needs the length of the run. Set the Trainer's max_epochs or max_steps.")


def progress(trainer: Trainer, within_batch: float) -> float:
    """Return the share of the run that is done, counting `within_batch` of the batch under way."""
    by_steps = by_epochs = 0.0
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    if trainer.max_steps > 0:
        stepped = batches.current.processed > batches.current.completed
        by_steps = (trainer.global_step + (0 if stepped else within_batch)) / trainer.max_steps
    if trainer.max_epochs and trainer.max_epochs > 0:
        within_epoch = (batches.current.completed + within_batch) / trainer.num_training_batches
        by_epochs = (trainer.current_epoch + within_epoch) / trainer.max_epochs
    return min(1.0, max(by_steps, by_epochs))


def epoch_is_complete(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def loss_scale(trainer: Trainer, optimizer: Optimizer) -> float | Tensor:
    """Return the factor that is still on the gradients just before `optimizer` steps."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not getattr(optimizer, "_step_supports_amp_scaling", False):
        return 1.0
    return scaler.scale(torch.ones((), device=trainer.strategy.root_device))
