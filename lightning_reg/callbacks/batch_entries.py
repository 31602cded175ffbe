"""Finding the inputs and the labels in a user's batch."""

from collections.abc import MutableMapping, MutableSequence, Sequence
from typing import Any

from torch import Tensor

from lightning_reg.errors import InputError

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
    return [locate(batch, key, "input_key") for key in (input_key if isinstance(input_key, list) else [input_key])]
