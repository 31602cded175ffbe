"""Scoring a user's module on extra batches, through one of its own steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torchmetrics import Metric

from lightning_reg.callbacks.monitoring.answers import AnswerRecorder, only_call, takes_the_same_outputs
from lightning_reg.engine.batches import batch_size_of
from lightning_reg.engine.keeper import Keeper
from lightning_reg.engine.randomness import set_random_state
from lightning_reg.engine.rehearsal import withhold_iterators
from lightning_reg.engine.step import Step, step_arguments
from lightning_reg.nn.modes import evaluation_mode
from lightning_reg.tasks.labels import LossCall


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


@dataclass
class ValidationLoss:
    """How to get the validation loss on training data. With neither way, the losses cannot be compared."""

    # One of torch's losses. It is taken on the training outputs, whatever weights or terms training adds.
    function: Any = None  # a `partial`
    is_training_loss: bool = False

    def of(self, step: Step) -> Tensor | None:
        call = only_call(step.calls)
        if self.function is not None and call is not None and takes_the_same_outputs(call.function, self.function.func):
            return self.function(call.outputs, call.labels)
        return step.loss if self.is_training_loss and not (call and _is_sum(call, step.loss)) else None


def _is_sum(call: LossCall, loss: Tensor) -> bool:
    """A sum over the batch differs with the loaders' batch sizes."""
    is_summed = call.arguments.get("reduction") == "sum"
    return is_summed and bool(loss >= call.function(call.outputs, call.labels, **call.arguments))


@contextmanager
def _training_steps_in_evaluation(keeper: Keeper) -> Iterator[None]:
    pl_module = keeper.trainer.lightning_module
    with torch.no_grad(), keeper.owner.rehearsal("validate"), evaluation_mode(pl_module):
        withhold_iterators(pl_module)
        yield


def training_loss_of(keeper: Keeper, batch: Any, random: dict[str, Any]) -> float | None:
    """Return what `training_step` gives for one batch from this random state, in evaluation mode."""
    with suppress(Exception), _training_steps_in_evaluation(keeper):  # it may need other batches
        set_random_state(random, keeper.trainer.strategy.root_device)
        with keeper.trainer.precision_plugin.val_step_context():
            return float(keeper.step.run_clean(batch, 0).loss)
    return None


def score_by_training_step(keeper: Keeper, batches: Iterable[Any], validation: ValidationLoss) -> dict[str, float]:
    """Return the "loss", and a classifier's "acc", from `training_step` in evaluation mode."""
    trainer = keeper.trainer
    means, answers = Means(), AnswerRecorder(trainer.strategy.root_device)
    with _training_steps_in_evaluation(keeper):
        for batch_idx, batch in enumerate(batches):
            size = batch_size_of(batch)
            with trainer.precision_plugin.val_step_context():
                step = keeper.step.run_clean(batch, batch_idx)
                answers.add(only_call(step.calls))
                if (loss := validation.of(step)) is not None:
                    means.add("loss", loss, size)
    scores = {name: mean_over_processes(trainer, value) for name, value in means.compute().items()}
    return scores | {name: value for name, value in answers.figures(trainer).items() if name == "acc"}
