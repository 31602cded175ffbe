"""Regression."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanAbsoluteError, MeanSquaredError

from lightning_reg.core.arguments import Positive, PositiveCount, checked
from lightning_reg.core.errors import InputError
from lightning_reg.modules.base import LitModule, Metrics


class LitRegressor(LitModule):
    """Trains any net on half the mean squared error, the convention of scikit-learn's `Lasso` and `ElasticNet`.

    The net learns the standardised target, and the module answers in the target's own units. It logs
    `train_loss`, and `loss` (both standardised), `rmse` and `mae` for validation and test.

    Args:
        target_mean: With `target_std`, the standardisation. By default it is that of the training split of one of
            our DataModules, and otherwise none.
        **shared: The arguments of `LitModule`.
    """

    @checked
    def __init__(
        self,
        model: str | nn.Module,
        num_outputs: PositiveCount = 1,
        pretrained: bool = False,
        *,
        target_mean: float | None = None,
        target_std: Positive | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, num_outputs, pretrained, **shared)
        self._finish_init(num_outputs=num_outputs, target_mean=target_mean, target_std=target_std)

    @property
    def _scale(self) -> float:
        return self.hparams["target_std"] or 1.0

    def setup(self, stage: str) -> None:
        targets = self._training_targets if stage == "fit" else None
        if targets is not None and self.hparams["target_mean"] is None and self.hparams["target_std"] is None:
            self.hparams.update(target_mean=float(targets.mean()), target_std=float(targets.std()) or 1.0)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        stored = checkpoint.get("hyper_parameters", {})  # the standardisation belongs to the weights
        self.hparams.update({name: stored[name] for name in ("target_mean", "target_std") if name in stored})

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).float() * self._scale + (self.hparams["target_mean"] or 0.0)

    def _training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs, _like(outputs, targets)) / (2 * self._scale**2)

    def _metrics(self) -> Metrics:
        return {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}

    def _update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        metrics["loss"].update(self._training_loss(outputs, targets), len(targets))
        for name in ("rmse", "mae"):
            metrics[name].update(outputs.flatten(), targets.flatten().to(outputs.dtype))


def _like(outputs: Tensor, targets: Tensor) -> Tensor:
    # N against N×1 would broadcast to N×N, and train on nonsense.
    if targets.numel() != outputs.numel():
        raise InputError(f"The model gives {tuple(outputs.shape)} values for {tuple(targets.shape)} targets.")
    return targets.reshape(outputs.shape).to(outputs.dtype)
