"""Callbacks that turn a training batch's labels into probabilities."""

from typing import Annotated, Any

from annotated_types import Gt
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_reg.core.arguments import AtLeastTwo, NonNegative, Probability, Share, checked
from lightning_reg.engine.batch_entries import BatchRegularizer, Key, locate, locate_inputs
from lightning_reg.functional.targets import smooth, soft_targets


class Mix(BatchRegularizer):
    """Gives each training sample MixUp or CutMix, and its label as `N×K` probabilities.

    Args:
        num_classes: K, or None for regression targets of shape `N×1`.
        mixup_alpha: The strength of MixUp; 0 turns it off.
        cutmix_alpha: The strength of CutMix; 0 turns it off. Inputs of shape `N×F` get MixUp alone.
        p: The chance that a sample is mixed at all.
        input_key: The batch's entry to mix, or several that share one pairing. By default the first of a list.
        target_key: The entry with the labels. By default the second of a list.
    """

    order = 10

    @checked
    def __init__(
        self,
        num_classes: AtLeastTwo | None,
        mixup_alpha: NonNegative = 0.2,
        cutmix_alpha: NonNegative = 1.0,
        *,
        p: Annotated[Probability, Gt(0)] = 1.0,
        input_key: Key | list[Key] | None = None,
        target_key: Key | None = None,
    ) -> None:
        from lightning_reg.augment import RandomMix

        self.num_classes, self.mixup_alpha, self.cutmix_alpha, self.p = num_classes, mixup_alpha, cutmix_alpha, p
        self.input_key, self.target_key = input_key, target_key
        self.transform = RandomMix(num_classes, mixup_alpha, cutmix_alpha, p)

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self.apply(batch)

    def apply(self, batch: Any) -> None:
        """Replace the batch's inputs and labels with mixed ones."""
        keys = locate_inputs(batch, self.input_key)
        target = locate(batch, self.target_key, "target_key")
        inputs, batch[target] = self.transform([batch[key] for key in keys], batch[target])
        for key, mixed in zip(keys, inputs, strict=True):
            batch[key] = mixed

    def soften(self, batch: Any) -> None:
        if self.num_classes:
            key = locate(batch, self.target_key, "target_key")
            batch[key] = soft_targets(batch[key], self.num_classes)

    def strength(self) -> dict[str, float | Tensor]:
        return {"mixup_alpha": self.mixup_alpha, "cutmix_alpha": self.cutmix_alpha}


class LabelSmoothing(BatchRegularizer):
    """Replaces a training batch's labels with `(1 − ε)y + ε/K`. Validation is left alone.

    Args:
        num_classes: K.
        epsilon: The share of each label that is spread over all classes.
        target_key: The batch's entry with the labels. By default the second of a list.
    """

    order = 11

    @checked
    def __init__(self, num_classes: AtLeastTwo, epsilon: Share = 0.1, *, target_key: Key | None = None) -> None:
        self.num_classes, self.epsilon, self.target_key = num_classes, epsilon, target_key

    @property
    def target_smoothing(self) -> float:
        """Tells a module that smooths in its own loss to leave that out."""
        return self.epsilon

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self.soften(batch)

    def soften(self, batch: Any) -> None:
        key = locate(batch, self.target_key, "target_key")
        batch[key] = smooth(soft_targets(batch[key], self.num_classes), self.epsilon)

    def strength(self) -> dict[str, float | Tensor]:
        return {"label_smoothing": self.epsilon}
