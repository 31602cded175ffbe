"""Reading along in a user's validation, without running anything again."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lightning_reg.callbacks.monitoring.answers import AnswerRecorder, only_call, repeatable, watched
from lightning_reg.callbacks.monitoring.clean_scoring import (
    Means,
    ValidationLoss,
    mean_over_processes,
    training_loss_of,
)
from lightning_reg.core.metric_names import as_logged
from lightning_reg.engine import internals
from lightning_reg.engine.batches import batch_size_of, copied
from lightning_reg.engine.keeper import Keeper
from lightning_reg.engine.randomness import random_state
from lightning_reg.engine.run_state import is_compiled
from lightning_reg.nn.overrides import Overrides
from lightning_reg.tasks.labels import LabelWatch

_TOLERANCE = 0.01


@dataclass
class _FirstBatch:
    batch: Any
    random: dict[str, Any]
    loss: float | None = None


class ValidationWatch:
    """Follows the labels through each `validation_step` on one loader, in one validation.

    Args:
        loss_name: Given the validation loss's name, it also gathers what tells how that loss is defined.
    """

    def __init__(self, keeper: Keeper, loss_name: str | None) -> None:
        self._keeper, self._module, self._loss_name = keeper, keeper.trainer.lightning_module, loss_name
        self.answers = AnswerRecorder(self._module.device)
        self.count = 0
        self._marks_labels = not is_compiled(self._module)  # that would compile it again
        self._overrides = Overrides()
        self._labels = LabelWatch()
        self._loss: partial[Tensor] | None = None
        self._means = Means()
        self._first: _FirstBatch | None = None

    def start_batch(self, batch: Any) -> None:
        self._labels, self._size = LabelWatch(), batch_size_of(batch)
        if self._loss_name and not self.count:
            self._first = _FirstBatch(copied(batch), random_state(self._module.device))
        if self._marks_labels:
            self._overrides.callback(self._labels.close)
            self._overrides.set(self._module, "validation_step", watched(self._module.validation_step, self._labels))

    def end_batch(self) -> None:
        self.stop()
        trainer, call = self._keeper.trainer, only_call(self._labels.calls)
        self._labels = LabelWatch()
        self.answers.add(call)
        if self._first and self._loss_name and not self.count:
            name = as_logged(self._loss_name, internals.logged_in_validation(trainer))
            self._first.loss = internals.after_first_batch(trainer, name)
        self.count += self._size
        if self._loss_name and call is not None and (loss := repeatable(call)):
            self._loss = loss
            with trainer.precision_plugin.val_step_context():
                self._means.add("loss", loss(call.outputs, call.labels), self._size)

    def stop(self) -> None:
        self._overrides.undo()

    def validation_loss(self, logged: float) -> ValidationLoss:
        """Find out how the logged loss is defined. Every process must call this together."""
        own = (self._means.compute().get("loss", math.nan), logged)
        seen, logged = (mean_over_processes(self._keeper.trainer, value) for value in own)
        if math.isclose(seen, logged, rel_tol=_TOLERANCE):
            return ValidationLoss(function=self._loss)
        return ValidationLoss(is_training_loss=self._has_the_training_loss())

    def _has_the_training_loss(self) -> bool:
        """Whether `training_step` returns what validation logged for its first batch."""
        first, agrees = self._first, False
        if first is not None and first.loss is not None:
            returned = training_loss_of(self._keeper, first.batch, first.random)
            agrees = returned is not None and math.isclose(returned, first.loss, rel_tol=_TOLERANCE)
        return self._keeper.trainer.strategy.reduce_boolean_decision(agrees)
