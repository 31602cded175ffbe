"""Reading along in a user's validation, without running anything again."""

import math
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_reg.callbacks.monitoring.answers import AnswerRecorder, only_call, repeatable, watched
from lightning_reg.callbacks.monitoring.clean_scoring import Means, mean_over_processes
from lightning_reg.engine.batches import batch_size_of
from lightning_reg.nn.overrides import Overrides
from lightning_reg.tasks.labels import LabelWatch


class ValidationWatch:
    """Follows the labels through each `validation_step` of one validation.

    Args:
        finds_loss: Whether to find out if the validation loss is plainly one of torch's.
    """

    def __init__(self, pl_module: Any, finds_loss: bool) -> None:
        self.answers = AnswerRecorder(pl_module.device)
        self._module, self._finds_loss = pl_module, finds_loss
        self._overrides = Overrides()
        self._labels: LabelWatch | None = None
        self._loss: partial[Tensor] | None = None
        self._means = Means()

    def start_batch(self, batch: Any) -> None:
        self._labels, self._size = LabelWatch(), batch_size_of(batch)
        self._overrides.callback(self._labels.close)
        self._overrides.set(self._module, "validation_step", watched(self._module.validation_step, self._labels))

    def end_batch(self) -> None:
        labels = self._labels
        self.stop()
        if labels is None:
            return
        call = only_call(labels.calls)
        self.answers.add(call)
        if self._finds_loss and call is not None and (loss := repeatable(call)):
            self._loss = loss
            with self._module.trainer.precision_plugin.val_step_context():
                self._means.add("loss", loss(call.outputs, call.labels), self._size)

    def stop(self) -> None:
        self._overrides.undo()
        self._labels = None

    def loss_that_gave(self, trainer: Trainer, logged: float) -> "partial[Tensor] | None":
        """Return the loss of torch's whose mean is the logged figure. Every process must call this together."""
        seen = mean_over_processes(trainer, self._means.compute().get("loss", math.nan))
        return self._loss if math.isclose(seen, mean_over_processes(trainer, logged), rel_tol=0.01) else None
