"""Callbacks that turn a training batch's labels into probabilities."""

from collections.abc import MutableMapping, MutableSequence, Sequence
from typing import Annotated, Any

from annotated_types import Gt
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_reg.arguments import AtLeastTwo, NonNegative, Probability, Share, checked
from lightning_reg.callbacks.base import Regularizer
from lightning_reg.errors import InputError
from lightning_reg.functional.targets import smooth, soft_targets

Key = int | str


# Tried in turn when a batch is a dict and no key is given.
_USUAL_KEYS = {
    "input_key": ("x", "input", "inputs", "image", "images", "pixel_values"),
    "target_key": ("y", "target", "targets", "label", "labels"),
}


def _locate(batch: Any, key: Key | None, argument: str) -> Key:
    """Return the key of a tensor in a batch whose entries can be replaced."""
    if not isinstance(batch, MutableSequence | MutableMapping):
        raise InputError(
            f"The batch is a {type(batch).__name__}, whose entries cannot be replaced. Have the collate function "
            "return a list or a dict, or add `def on_before_batch_transfer(self, batch, _): return list(batch)` "
            "to the module."
        )
    keys = list(batch) if isinstance(batch, MutableMapping) else list(range(len(batch)))
    if key is None:
        position = list(_USUAL_KEYS).index(argument)
        usual: list[Any] = [name for name in (*_USUAL_KEYS[argument], position) if name in keys]
        key = usual[0] if len(usual) == 1 else None
    elif isinstance(key, int) and key < 0 and isinstance(batch, Sequence):
        key += len(batch)
    if key is None or key not in keys or not isinstance(batch[key], Tensor):
        raise InputError(f"Set {argument} to the entry that holds the tensor. The batch has the entries {keys}.")
    return key


class Mix(Regularizer):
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
        asked = self.input_key if isinstance(self.input_key, list) else [self.input_key]
        keys = [_locate(batch, key, "input_key") for key in asked]
        target = _locate(batch, self.target_key, "target_key")
        inputs, batch[target] = self.transform([batch[key] for key in keys], batch[target])
        for key, mixed in zip(keys, inputs, strict=True):
            batch[key] = mixed

    def soften(self, batch: Any) -> None:
        if self.num_classes:
            key = _locate(batch, self.target_key, "target_key")
            batch[key] = soft_targets(batch[key], self.num_classes)

    def strength(self) -> dict[str, float | Tensor]:
        return {"mixup_alpha": self.mixup_alpha, "cutmix_alpha": self.cutmix_alpha}


class LabelSmoothing(Regularizer):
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
        key = _locate(batch, self.target_key, "target_key")
        batch[key] = smooth(soft_targets(batch[key], self.num_classes), self.epsilon)

    def strength(self) -> dict[str, float | Tensor]:
        return {"label_smoothing": self.epsilon}
