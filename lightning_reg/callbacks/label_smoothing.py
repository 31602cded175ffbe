"""Label smoothing (Szegedy et al., 2016)."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_reg.core.arguments import AtLeastTwo, Share, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.strength import Strength
from lightning_reg.engine.batches import Keys, Path, ask_for, find_target, find_targets, tensors_in
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.step import Step
from lightning_reg.functional.schedules import Schedule
from lightning_reg.functional.targets import soft_targets
from lightning_reg.tasks.labels import LossCall
from lightning_reg.tasks.losses import OVER_CLASSES, refuse_second_smoothing


class LabelSmoothing(Regularizer):
    """Has the training loss aim at `(1 − ε)y + ε/K`. The step still sees its own labels, and validation is left alone.

    It acts in torch's cross-entropy, negative log-likelihood and binary cross-entropy, wherever the step or its
    net calls them with the batch's labels.

    Args:
        num_classes: K. It is needed only with `soft`.
        epsilon: The share of each label that is spread over all classes.
        soft: Give the step `N×K` probabilities instead, for a loss of your own that takes them.
        schedule: As for `Regularizer`.
        target_key: The batch's entry with the labels, where that is in doubt, or a list of several.
    """

    entry = "label_smoothing"
    phase = "batch"
    epsilon = Strength(below=1, label="label_smoothing")

    @checked
    def __init__(
        self,
        num_classes: AtLeastTwo | None = None,
        epsilon: Share = 0.1,
        *,
        soft: bool = False,
        schedule: Schedule = "constant",
        target_key: Keys | None = None,
    ) -> None:
        if soft and num_classes is None:
            raise ArgumentError("num_classes", "is needed with soft=True.")
        self.num_classes, self.epsilon, self.soft = num_classes, epsilon, soft
        self.schedule, self.target_key = schedule, target_key

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reached: Any = None  # the entry whose labels have been seen to reach the loss
        for name, layer in pl_module.named_modules():
            if isinstance(layer, nn.CrossEntropyLoss):
                refuse_second_smoothing(f"the loss {name!r}", layer.label_smoothing)
            elif type(layer).__module__.startswith("timm.loss"):
                refuse_second_smoothing(f"the loss {name!r}", getattr(layer, "smoothing", 0))

    def shape_targets(self, step: Step) -> None:
        if self.soft and self.num_classes:
            for path in find_targets(step.batch, self.target_key):
                step.give_probabilities(path, self.num_classes)

    def before_batch(self, step: Step) -> None:
        for path in self._candidates(step):
            step.target(path).smoothing = self.epsilon

    def _candidates(self, step: Step) -> list[Path]:
        """In a batch such as `(x, y, index)`, the loss shows which entry holds the labels."""
        if self.target_key is not None or find_target(step.batch) is not None:
            return find_targets(step.batch, self.target_key)
        tensors = tensors_in(step.batch)
        if self._reached in tensors:
            return [self._reached]
        if integers := [path for path, tensor in tensors.items() if not tensor.is_floating_point()]:
            return integers
        raise ask_for("target_key", step.batch)

    def after_forward(self, step: Step) -> None:
        is_skipped = step.output is None and step.module.automatic_optimization
        if self._reached is not None or step.soft_classes or is_skipped:
            return
        calls = [call for call in step.calls if call.can_smooth and step.targets[call.entry].smoothing is not None]
        if not calls:
            raise InputError(
                "LabelSmoothing cannot act: the labels reached no cross-entropy, negative log-likelihood or binary "
                "cross-entropy of torch's. For a loss of your own that takes N×K probabilities, pass soft=True. If "
                "the labels are in another entry of the batch, set target_key. Otherwise leave the smoothing out."
            )
        if self.target_key is None and len({call.entry for call in calls}) > 1:
            raise ask_for("target_key", step.batch)
        self._reached = calls[0].entry
        self._check_classes([call for call in calls if call.function in OVER_CLASSES and call.outputs.ndim > 1])

    def _check_classes(self, calls: list[LossCall]) -> None:
        if self.num_classes is None or not calls or any(call.outputs.shape[1] == self.num_classes for call in calls):
            return
        labels = calls[0].labels
        if not labels.is_floating_point():
            soft_targets(labels[labels != calls[0].arguments["ignore_index"]].cpu(), self.num_classes)  # names a label
        raise ArgumentError(
            "num_classes", f"is {self.num_classes}, but the loss has {calls[0].outputs.shape[1]} classes."
        )
