"""Finding and replacing the inputs and the labels in a user's batch."""

import copy
from collections.abc import Callable, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_reg.callbacks.base import Regularizer
from lightning_reg.core.errors import InputError
from lightning_reg.nn.overrides import Overrides

Key = int | str

# Tried in turn when a batch is a dict and no key is given.
_USUAL_KEYS = {
    "input_key": ("x", "input", "inputs", "image", "images", "pixel_values"),
    "target_key": ("y", "target", "targets", "label", "labels"),
}


def locate(batch: Any, key: Key | None, argument: str) -> Key:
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


def locate_inputs(batch: Any, input_key: Key | list[Key] | None) -> list[Key]:
    asked = input_key if isinstance(input_key, list) else [input_key]
    if not asked:
        raise InputError("input_key is an empty list. Name the entries that hold the inputs, or leave it out.")
    return list(dict.fromkeys(locate(batch, key, "input_key") for key in asked))


def _in_its_own_container(transfer: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    batch = transfer(*arguments, **keywords)
    return copy.copy(batch) if isinstance(batch, MutableSequence | MutableMapping) else batch


class BatchRegularizer(Regularizer):
    """Replaces entries of a batch, in a copy of its container: a loader may give the same object in every epoch."""

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        strategy = trainer.strategy
        overrides.set(strategy, "batch_to_device", partial(_in_its_own_container, strategy.batch_to_device))
