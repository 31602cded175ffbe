"""One class for each sample."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy, MulticlassCalibrationError

from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.metric_names import Mode
from lightning_reg.core.task import Answers, Target, Task
from lightning_reg.diagnostics.calibration import fit_temperature
from lightning_reg.functional.losses import cross_entropy, in_parts
from lightning_reg.functional.targets import IGNORE_INDEX, hard_labels, mixed_probabilities
from lightning_reg.tasks.metrics import BalancedAccuracy, CalibratedLoss, Mean


def likeliest(probabilities: np.ndarray, spread: np.ndarray | None, names: Sequence[str] | None) -> Answers:
    chosen = np.arange(len(probabilities)), probabilities.argmax(axis=1)
    prediction = np.array(names, object)[chosen[1]]
    return Answers(prediction, probabilities[chosen], None if spread is None else spread[chosen])


class Classification(Task):
    name = "classification"
    size_setting = "num_classes"
    modes: ClassVar[Mapping[str, Mode]] = {
        "loss": "min",
        "acc": "max",
        "balanced_acc": "max",
        "loss_calibrated": "min",
        "ece": "min",
    }
    headline: ClassVar[Mapping[str, str]] = {"acc": "accuracy", "loss": "loss", "ece": "calibration error"}
    curves: ClassVar[Mapping[str, str]] = {"loss": "Loss", "acc": "Accuracy"}

    class_weights: Tensor | None = None

    def begin(self, training_targets: np.ndarray | None) -> None:
        self.settings["temperature"] = 1.0
        weights, count = self.settings["class_weights"], self.settings["num_classes"]
        if weights == "balanced":
            if training_targets is None:
                raise ArgumentError("class_weights", "'balanced' needs one of our DataModules. Give a list of weights.")
            weights = len(training_targets) / count / np.bincount(training_targets, minlength=count).clip(1)
        self.class_weights = None if weights is None else torch.tensor(weights, dtype=torch.float32)

    def adopt(self, stored: Mapping[str, Any]) -> None:
        self.settings["temperature"] = stored.get("temperature", 1.0)

    def loss(self, outputs: Tensor, target: Target) -> Tensor:
        if self.class_weights is not None:
            self.class_weights = self.class_weights.to(outputs.device)
        smoothing = self.settings["label_smoothing"] if target.smoothing is None else target.smoothing
        return cross_entropy(outputs, mixed_probabilities(target, outputs.shape[1]), smoothing, self.class_weights)

    def metrics(self, for_test: bool) -> dict[str, Metric]:
        common = {"num_classes": self.settings["num_classes"], "ignore_index": IGNORE_INDEX, "validate_args": False}
        metrics: dict[str, Metric] = {
            "loss": Mean(),
            "acc": MulticlassAccuracy(average="micro", **common),
            "balanced_acc": BalancedAccuracy(self.settings["num_classes"]),
            "loss_calibrated": CalibratedLoss(),
            "ece": MulticlassCalibrationError(**common),
        }
        if for_test:
            del metrics["loss_calibrated"]  # it would choose its temperature on the test split
        return metrics

    def update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        count = self.settings["num_classes"]
        if outputs.shape[1] != count or outputs.ndim != targets.ndim + (not targets.is_floating_point()):
            raise ArgumentError(
                "num_classes", f"there are {count} classes, but the net gives outputs of shape {tuple(outputs.shape)}."
            )
        labels = hard_labels(targets).long()
        metrics["loss"].update(cross_entropy(outputs, targets), (labels != IGNORE_INDEX).sum())
        for name in ("acc", "balanced_acc"):
            metrics[name].update(outputs.argmax(dim=1), labels)
        if "loss_calibrated" in metrics:
            for part in in_parts(outputs, labels):  # it works on many scaled copies
                metrics["loss_calibrated"].update(*part)
        metrics["ece"].update(outputs.softmax(dim=1), labels)

    def calibrate(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        fitted = {"temperature": fit_temperature(outputs, targets)}
        self.settings.update(fitted)
        return fitted

    def calibrated(self, outputs: Tensor) -> Tensor:
        return outputs / self.settings["temperature"]

    def answers(self, mean: np.ndarray, spread: np.ndarray | None, names: Sequence[str] | None) -> Answers:
        answers = likeliest(mean, spread, names)
        answers.probabilities = mean
        return answers

    def pictures(self, outputs: Tensor, targets: Tensor, names: Sequence[str] | None) -> dict[str, Any]:
        from lightning_reg.diagnostics import pictures

        temperature = self.settings["temperature"]
        return {
            "reliability": pictures.reliability_diagram(outputs, targets, None if temperature == 1 else temperature),
            "confusion": pictures.confusion_matrix(outputs.argmax(dim=1), targets, names or ()),
        }
