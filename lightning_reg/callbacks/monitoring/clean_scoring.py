"""Scoring a user's module on extra batches, through one of its own steps."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torchmetrics import Metric

from lightning_reg.callbacks.monitoring.answers import AnswerRecorder, only_call, takes_the_same_outputs
from lightning_reg.engine.batches import batch_size_of
from lightning_reg.engine.keeper import Keeper
from lightning_reg.engine.step import Step, step_arguments
from lightning_reg.nn.modes import evaluation_mode


class Means:
    """Figures of batches, weighted by their sizes as Lightning weighs them."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[Any, int]]] = defaultdict(list)

    def add(self, name: str, value: Any, size: int) -> None:
        self._values[name].append((value.detach() if isinstance(value, Tensor) else value, size))

    def compute(self) -> dict[str, float]:
        return {
            name: sum(float(value) * size for value, size in pairs) / sum(size for _, size in pairs)
            for name, pairs in self._values.items()
        }


def mean_over_processes(trainer: Any, value: float) -> float:
    return float(trainer.strategy.reduce(torch.tensor(value, device=trainer.strategy.root_device)))


@torch.no_grad()
def score_by_validation_step(keeper: Keeper, batches: Iterable[Any]) -> dict[str, float]:
    """Return what the validation steps would log for these batches, by name."""
    trainer, pl_module = keeper.trainer, keeper.trainer.lightning_module
    means, size = Means(), 1
    metrics: dict[str, Metric] = {}

    def record(name: str, value: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        if isinstance(value, Metric):
            metrics[name] = value
        else:
            means.add(name, value, batch_size or size)

    first_loader = (
        {"dataloader_idx": 0} if is_param_in_hook_signature(pl_module.validation_step, "dataloader_idx", True) else {}
    )
    with keeper.owner.rehearsal("validate", record), evaluation_mode(pl_module):
        pl_module.on_validation_epoch_start()
        for batch_idx, batch in enumerate(batches):
            size = batch_size_of(batch)
            pl_module.on_validation_batch_start(batch, batch_idx, **first_loader)
            with trainer.precision_plugin.val_step_context():
                pl_module.validation_step(*step_arguments(pl_module.validation_step, batch, batch_idx), **first_loader)
        scores = means.compute() | {name: float(metric.compute()) for name, metric in metrics.items()}
    return {name: mean_over_processes(trainer, scores[name]) for name in sorted(scores)}


@torch.no_grad()
def score_by_training_step(
    keeper: Keeper, batches: Iterable[Any], validation_loss: "partial[Tensor] | None"
) -> dict[str, float]:
    """Return the "loss", and a classifier's "acc", from `training_step` in evaluation mode.

    Args:
        validation_loss: Validation's loss, if it is one of torch's. It is then taken in place of training's,
            which may have weights, smoothing or further terms.
    """
    trainer, pl_module = keeper.trainer, keeper.trainer.lightning_module
    means, answers = Means(), AnswerRecorder(trainer.strategy.root_device)
    with keeper.owner.rehearsal("validate"), evaluation_mode(pl_module):
        for batch_idx, batch in enumerate(batches):
            size = batch_size_of(batch)
            with trainer.precision_plugin.val_step_context():
                step = keeper.step.run_clean(batch, batch_idx)
                answers.add(only_call(step.calls))
                if (loss := _loss_of(step, validation_loss)) is not None:
                    means.add("loss", loss, size)
    scores = {name: mean_over_processes(trainer, value) for name, value in means.compute().items()}
    return scores | {name: value for name, value in answers.figures(trainer).items() if name == "acc"}


def _loss_of(step: Step, validation_loss: "partial[Tensor] | None") -> Tensor | None:
    call = only_call(step.calls)
    if call is None or validation_loss is None:
        return step.loss
    if takes_the_same_outputs(call.function, validation_loss.func):
        return validation_loss(call.outputs, call.labels)
    return None  # the two losses cannot be compared
