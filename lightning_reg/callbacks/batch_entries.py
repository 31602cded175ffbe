"""Finding and replacing the inputs and the labels in a user's batch."""

from collections.abc import Iterator, MutableMapping, MutableSequence, Sequence
from contextlib import contextmanager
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
    asked = input_key if isinstance(input_key, list) else [input_key]
    if not asked:
        raise InputError("input_key is an empty list. Name the entries that hold the inputs, or leave it out.")
    return list(dict.fromkeys(locate(batch, key, "input_key") for key in asked))


def _entries(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, MutableMapping):
        return dict(batch)
    return dict(enumerate(batch)) if isinstance(batch, MutableSequence) else {}


class Replacements:
    """The entries that callbacks replaced in a batch. They go back, as a loader may give the same object again."""

    def __init__(self) -> None:
        self.batch: Any = None
        self._originals: dict[Any, Any] = {}

    @contextmanager
    def noted(self, batch: Any) -> Iterator[None]:
        self.undo()
        before = _entries(batch)
        yield
        self._originals = {key: value for key, value in before.items() if batch[key] is not value}
        self.batch = batch if self._originals else None

    def undo(self) -> None:
        for key in self._originals.keys() & _entries(self.batch).keys():  # a step may take its batch apart
            self.batch[key] = self._originals[key]
        self.batch, self._originals = None, {}
