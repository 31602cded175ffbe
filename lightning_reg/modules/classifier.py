"""Classification."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy, MulticlassCalibrationError

from lightning_reg.core.arguments import AtLeastTwo, Fraction, NonNegative, Positive, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.functional.losses import cross_entropy
from lightning_reg.functional.targets import IGNORE_INDEX, hard_labels, unsmooth
from lightning_reg.modules.base import LitModule, Metrics
from lightning_reg.modules.metrics import BalancedAccuracy, CalibratedLoss


class LitClassifier(LitModule):
    """Trains any net that maps a batch to logits, on hard or soft labels.

    It logs `train_loss`, `val_loss_calibrated`, and `loss`, `acc`, `balanced_acc` and `ece` for validation and test.
    Only the training loss is smoothed or weighted.

    Args:
        label_smoothing: ε of the training loss. A `LabelSmoothing` callback takes its place.
        class_weights: One for each class, or "balanced" for the inverse of their share of the training split.
        temperature: Divides the logits in testing and prediction.
        **shared: The arguments of `LitModule`.
    """

    @checked
    def __init__(
        self,
        model: str | nn.Module,
        num_classes: AtLeastTwo,
        pretrained: bool = False,
        *,
        label_smoothing: Fraction = 0.1,
        class_weights: Literal["balanced"] | Sequence[NonNegative] | Tensor | None = None,
        temperature: Positive = 1.0,
        **shared: Any,
    ) -> None:
        super().__init__(model, num_classes, pretrained, **shared)
        if class_weights is not None and not isinstance(class_weights, str):
            class_weights = [float(weight) for weight in class_weights]
            if len(class_weights) != num_classes:
                raise ArgumentError("class_weights", f"has {len(class_weights)} values for {num_classes} classes.")
        self.num_classes = num_classes
        self.expects_colour = isinstance(model, str) and "in_chans" not in (shared.get("model_args") or {})
        self._epsilon_in_targets = 0.0
        self._class_weights: Tensor | None = None
        self._finish_init(
            num_classes=num_classes,
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            temperature=temperature,
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.expects_colour and x.ndim == 4 and x.shape[1] == 1:
            x = x.expand(-1, 3, -1, -1)
        return super().forward(x)

    def calibrated(self, outputs: Tensor) -> Tensor:
        return outputs / self.hparams["temperature"]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is not None:  # the temperature belongs to the weights
            self.hparams["temperature"] = checkpoint.get("hyper_parameters", {}).get("temperature", 1.0)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.hparams["temperature"] = 1.0
        self._epsilon_in_targets = self._smoothed_by_callback
        weights = self.hparams["class_weights"]
        if weights == "balanced":
            targets = self._training_targets
            if targets is None:
                raise ArgumentError("class_weights", "'balanced' needs one of our DataModules. Give a list of weights.")
            weights = len(targets) / self.num_classes / np.bincount(targets, minlength=self.num_classes).clip(1)
        self._class_weights = (
            None if weights is None else torch.tensor(weights, dtype=torch.float32, device=self.device)
        )

    def _training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self._epsilon_in_targets:
            return cross_entropy(outputs, targets, self.hparams["label_smoothing"], self._class_weights)
        # Class weights apply before smoothing, wherever that was done.
        targets = unsmooth(targets, self._epsilon_in_targets)
        return cross_entropy(outputs, targets, self._epsilon_in_targets, self._class_weights)

    def _metrics(self) -> Metrics:
        common: dict[str, Any] = {"num_classes": self.num_classes, "ignore_index": IGNORE_INDEX, "validate_args": False}
        return {
            "acc": MulticlassAccuracy(average="micro", **common),
            "balanced_acc": BalancedAccuracy(average="none", **common),
            "loss_calibrated": CalibratedLoss(),
            "ece": MulticlassCalibrationError(**common),
        }

    def _update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        if outputs.shape[1] != self.num_classes or outputs.ndim != targets.ndim + (not targets.is_floating_point()):
            raise ArgumentError(
                "num_classes",
                f"there are {self.num_classes} classes, but the net gives outputs of shape {tuple(outputs.shape)}.",
            )
        labels = hard_labels(targets).long()
        metrics["loss"].update(cross_entropy(outputs, targets), (labels != IGNORE_INDEX).sum())
        for name in ("acc", "balanced_acc"):
            metrics[name].update(outputs.argmax(dim=1), labels)
        if "loss_calibrated" in metrics:
            metrics["loss_calibrated"].update(outputs, labels)
        metrics["ece"].update(F.softmax(outputs, dim=1), labels)
