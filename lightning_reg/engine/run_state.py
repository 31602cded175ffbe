"""Questions about the fit under way."""

import math
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_reg.core.errors import InputError, RegularizationWarning
from lightning_reg.core.metric_names import Mode, mode_from_name
from lightning_reg.core.task import TaskModule
from lightning_reg.engine import internals


def callbacks_of[C](trainer: Any, kind: type[C] | tuple[type[C], ...]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def is_checking(trainer: Trainer) -> bool:
    """Whether the validation under way is one of a fit's, and not its sanity check."""
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def is_compiled(module: nn.Module) -> bool:
    return internals.is_compiled_whole(module) or any(
        hasattr(layer, "_orig_mod") or layer._compiled_call_impl is not None for layer in module.modules()
    )


def warn(trainer: Trainer, message: str) -> None:
    """Warn from the first process only."""
    if trainer.is_global_zero:
        warnings.warn(message, RegularizationWarning, stacklevel=2)


def declared_modes(trainer: Trainer) -> dict[str, Mode]:
    """Return the direction of each figure for which the module's task, or a logged torchmetrics object, has one."""
    modes: dict[str, Mode] = {
        name: "max" if metric.higher_is_better else "min"
        for name, metric in internals.logged_metrics(trainer).items()
        if metric.higher_is_better is not None
    }
    if isinstance(module := trainer.lightning_module, TaskModule):
        modes |= {f"{split}_{name}": mode for name, mode in module.task.modes.items() for split in ("val", "test")}
    return modes


def mode_of(trainer: Trainer, name: str) -> Mode | None:
    return declared_modes(trainer).get(name) or mode_from_name(name)


def total_steps(trainer: Trainer) -> float:
    """Return the length of the run in optimizer steps, which is infinite when it is not known."""
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def scheduled_step(trainer: Trainer, batch_idx: int) -> int:
    """Return where a batch stands among `total_steps`. After a resume with another batch size, no counter tells."""
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    if math.isinf(batches) or total_steps(trainer) in (trainer.max_steps, math.inf):
        return trainer.global_step
    return trainer.current_epoch * math.ceil(batches / accumulated) + batch_idx // accumulated


def require_length(trainer: Trainer, what: str) -> None:
    if trainer.max_steps <= 0 and (trainer.max_epochs or 0) <= 0:
        raise InputError(f"{what} needs the length of the run. Set the Trainer's max_epochs or max_steps.")


def progress(trainer: Trainer) -> float:
    """Return the share of the run that is done in the middle of the batch under way."""
    by_steps = by_epochs = 0.0
    if trainer.max_steps > 0:
        by_steps = (trainer.global_step + 0.5) / trainer.max_steps
    if trainer.max_epochs and trainer.max_epochs > 0:
        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        by_epochs = (trainer.current_epoch + (done + 0.5) / trainer.num_training_batches) / trainer.max_epochs
    return min(1.0, max(by_steps, by_epochs))


def loss_scale(trainer: Trainer, optimizer: Optimizer) -> float | Tensor:
    """Return the factor that is still on the gradients just before `optimizer` steps."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not getattr(optimizer, "_step_supports_amp_scaling", False):
        return 1.0
    return scaler.scale(torch.ones((), device=trainer.strategy.root_device))
