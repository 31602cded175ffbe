"""A user's batch, whatever its containers: finding its inputs and labels, and replacing them in a copy."""

import copy
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.core.metric_names import words_of

# An entry's name or position, or a path to a nested one such as "inputs.image".
Key = int | str
Keys = Key | list[Key]
Path = tuple[Any, ...]

_INPUT_NAMES = ("x", "input", "inputs", "image", "images", "pixel_values")
_TARGET_NAMES = ("y", "target", "targets", "label", "labels")
_MASK_NAMES = ("mask", "masks")


def _acts_as_mapping(node: Any) -> bool:
    return isinstance(node, Mapping) or (hasattr(node, "items") and hasattr(node, "to"))  # as a graph does


def _entries(node: Any) -> dict[Any, Any]:
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if _acts_as_mapping(node):
        return dict(node.items())
    attributes = getattr(node, "__dict__", None) or {n: getattr(node, n, None) for n in getattr(node, "__slots__", ())}
    if hasattr(node, "__dataclass_fields__"):
        return attributes
    return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}


def tensors_in(batch: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Return each tensor by the keys that lead to it."""
    if isinstance(batch, Tensor):
        return {path: batch}
    found: dict[Path, Tensor] = {}
    if not isinstance(batch, str | bytes | int | float):
        for key, entry in _entries(batch).items():
            found |= tensors_in(entry, (*path, key))
    return found


def replaced(batch: Any, tensors: Mapping[Path, Tensor]) -> Any:
    """Return the batch with other tensors. Its containers are copied, as a loader may give them again."""
    if not tensors:
        return batch
    if () in tensors:
        return tensors[()]
    entries = _entries(batch)
    changes = {
        key: replaced(entries[key], {path[1:]: tensor for path, tensor in tensors.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in tensors)
    }
    if isinstance(batch, tuple):
        values = (entries | changes).values()
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return type(batch)(entries | changes)  # type: ignore[call-arg]
    twin = copy.copy(batch)
    for key, value in changes.items():
        if isinstance(batch, list) or _acts_as_mapping(batch):
            twin[key] = value
        else:
            setattr(twin, key, value)
    return twin


def copied(batch: Any, device: torch.device | str | None = None) -> Any:
    return replaced(batch, {path: tensor.to(device, copy=True) for path, tensor in tensors_in(batch).items()})


def batch_size_of(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 1 if it has none."""
    first = next(iter(tensors_in(batch).values()), None)
    return len(first) if first is not None and first.ndim else 1


def key_of(path: Path) -> Key:
    return path[0] if len(path) == 1 else ".".join(map(str, path))


def ask_for(argument: str, batch: Any) -> InputError:
    names = [key_of(path) for path in tensors_in(batch) if path]
    what = "labels" if argument == "target_key" else "inputs"
    return InputError(
        f"Set {argument} to the entry that holds the {what}, or to a list of several. The batch has tensors in "
        f"{names[:20]}."
    )


def _under(batch: Any, key: Key) -> list[Path]:
    """Return the tensors in an entry."""
    node, path = batch, []
    for part in [key] if not isinstance(key, str) or key in _entries(batch) else key.split("."):
        entries = {} if isinstance(node, Tensor) else _entries(node)
        if part not in entries and str(part).lstrip("-").isdigit():
            part = int(part)
            if isinstance(node, list | tuple) and -len(node) <= part < len(node):
                part = list(entries)[part]
        if part not in entries:
            return []
        node = entries[part]
        path.append(part)
    return list(tensors_in(node, tuple(path)))


def _named(paths: Any, names: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if path and str(path[-1]).lower() in names]


def _in_entries(batch: Any, keys: Keys, argument: str) -> list[Path]:
    if keys == []:
        raise InputError(f"{argument} is an empty list. Name some of the batch's entries, or leave it out.")
    groups = [_under(batch, key) for key in (keys if isinstance(keys, list) else [keys])]
    if not all(groups):
        raise ask_for(argument, batch)
    return list(dict.fromkeys(path for group in groups for path in group))


def find_target(batch: Any) -> Path | None:
    """Return where the labels are, unless that is in doubt."""
    tensors = tensors_in(batch)
    found = _named(tensors, _TARGET_NAMES)
    if not found and len(tensors) == 2 and _named(tensors, ("image", "images")):
        found = _named(tensors, _MASK_NAMES)
    if not found and len({path[:1] for path in tensors}) == 2 and _under(batch, 0):  # a pair, beside any text
        found = _under(batch, 1)
    return found[0] if len(found) == 1 else None


def find_targets(batch: Any, keys: Keys | None) -> list[Path]:
    """Return all the tensors in the entries named, or the usual labels, or else ask the user."""
    if keys is not None:
        return _in_entries(batch, keys, "target_key")
    if (path := find_target(batch)) is None:
        raise ask_for("target_key", batch)
    return [path]


def is_named_as_labels(path: Path) -> bool:
    return any(word.rstrip("0123456789") in _TARGET_NAMES for word in words_of(str(path[-1])))


def is_named_as_mask(path: Path) -> bool:
    return any(word in _MASK_NAMES for word in words_of(str(path[-1])))


def find_inputs(batch: Any, keys: Keys | None, targets: Collection[Path | None] = ()) -> list[Path]:
    """Return where the inputs are: all the tensors in the entries named, or in the usual one."""
    if keys is not None:
        found = _in_entries(batch, keys, "input_key")
    elif isinstance(batch, Tensor):
        found = [()]
    else:
        usual = [found for key in (*_INPUT_NAMES, 0) if (found := _under(batch, key))]
        usual = usual or [[path] for path in _named(tensors_in(batch), _INPUT_NAMES)]
        found = usual[0] if len(set(map(tuple, usual))) == 1 else []
    paths = [path for path in found if path not in targets]
    if not paths:
        raise ask_for("input_key", batch)
    return paths
