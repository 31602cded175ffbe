"""Numbers for each sample. The net learns them standardised, and the module answers in their own units."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric

from lightning_reg.core.errors import InputError
from lightning_reg.core.metric_names import Mode
from lightning_reg.core.task import Answers, Target, Task
from lightning_reg.tasks.metrics import Mean


class Regression(Task):
    name = "regression"
    size_setting = "num_outputs"
    modes: ClassVar[Mapping[str, Mode]] = {"loss": "min", "rmse": "min", "mae": "min"}
    headline: ClassVar[Mapping[str, str]] = {"rmse": "RMSE", "mae": "MAE"}
    curves: ClassVar[Mapping[str, str]] = {"loss": "Loss", "rmse": "Root mean squared error"}
    has_classes = False

    @property
    def _scale(self) -> float:
        return self.settings["target_std"] or 1.0

    def prepare(self, training_targets: np.ndarray | None) -> None:
        is_given = self.settings["target_mean"] is not None or self.settings["target_std"] is not None
        if training_targets is not None and not is_given:
            mean, std = float(training_targets.mean()), float(training_targets.std())
            self.settings.update(target_mean=mean, target_std=std or 1.0)

    def adopt(self, stored: Mapping[str, Any]) -> None:
        self.settings.update({name: stored[name] for name in ("target_mean", "target_std") if name in stored})

    def in_units(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self._scale + (self.settings["target_mean"] or 0.0)

    def loss(self, outputs: Tensor, target: Target) -> Tensor:
        if target.smoothing is not None:
            raise InputError("LabelSmoothing cannot act on a target that is a number. Leave it out.")
        # N against N×1 would broadcast to N×N, and train on nonsense.
        if target.labels.numel() != outputs.numel():
            raise InputError(f"The model gives {tuple(outputs.shape)} values for {tuple(target.labels.shape)} targets.")
        partners = None if target.partners is None else target.partners.to(outputs.dtype)
        values = Target(target.labels.to(outputs.dtype), partners, target.shares).blended()
        return F.mse_loss(outputs, values.reshape(outputs.shape)) / (2 * self._scale**2)

    def metrics(self, for_test: bool) -> dict[str, Metric]:
        return {"loss": Mean(), "rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}

    def update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        metrics["loss"].update(self.loss(outputs, Target(targets)), len(targets))
        for name in ("rmse", "mae"):
            metrics[name].update(outputs.flatten(), targets.flatten().to(outputs.dtype))

    def trivial_loss(self, targets: Tensor) -> float:
        return float(self.loss(targets.float().mean().expand_as(targets), Target(targets)))

    def answers(self, mean: np.ndarray, spread: np.ndarray | None, names: Sequence[str] | None) -> Answers:
        return Answers(mean[:, 0], spread=None if spread is None else spread[:, 0])

    def pictures(self, outputs: Tensor, targets: Tensor, names: Sequence[str] | None) -> dict[str, Any]:
        from lightning_reg.diagnostics import pictures

        return {"predictions": pictures.predictions(outputs, targets)}
