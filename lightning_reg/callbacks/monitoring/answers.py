"""The calibration of a user's classifier, read from the logits that its layers return."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_calibration_error

from lightning_reg.callbacks.monitoring.clean_sample import targets_of


class AnswerRecorder:
    """Takes the last `N×K` output in each step for the logits, when the batch's labels fit it."""

    def __init__(self, pl_module: LightningModule) -> None:
        self._hooks = [layer.register_forward_hook(self._note) for layer in pl_module.modules()]
        self._logits: Tensor | None = None
        self._answers: list[Tensor] = []

    def _note(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 2 and output.is_floating_point():
            self._logits = output

    def end_batch(self, batch: Any) -> None:
        logits, labels, self._logits = self._logits, targets_of(batch), None
        if logits is None or labels is None or labels.dtype != torch.int64:
            return
        if labels.shape == logits.shape[:1] and logits.shape[1] > 1:
            confidence, predicted = logits.float().softmax(dim=1).max(dim=1)
            self._answers.append(torch.stack([confidence, predicted == labels]))

    def close(self) -> float | None:
        """Remove the hooks, and return the expected calibration error if this is a classifier."""
        for hook in self._hooks:
            hook.remove()
        if not self._answers:
            return None
        confidence, correct = torch.cat(self._answers, dim=1).nan_to_num()
        return float(binary_calibration_error(confidence, correct.long(), validate_args=False))
