"""Classification."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from lightning_reg.core.arguments import AtLeastTwo, Fraction, NonNegative, Positive, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.modules.base import LitModule
from lightning_reg.tasks.classification import Classification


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

    task_class = Classification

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
