"""A user's batch, whatever its containers: finding its inputs and labels, and replacing them in a copy."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from lightning_reg.core.errors import InputError

# An entry's name or position, or a path to a nested one such as "inputs.image".
Key = int | str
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


def ask_for(argument: str, batch: Any) -> InputError:
    names = [path[0] if len(path) == 1 else ".".join(map(str, path)) for path in tensors_in(batch) if path]
    what = "labels" if argument == "target_key" else "inputs"
    return InputError(f"Set {argument} to the entry that holds the {what}. The batch has tensors in {names[:20]}.")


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


def find_target(batch: Any, key: Key | None = None) -> Path | None:
    """Return where the labels are, unless that is in doubt."""
    if key is not None:
        found = _under(batch, key)
        if len(found) != 1:
            raise ask_for("target_key", batch)
        return found[0]
    tensors = tensors_in(batch)
    found = _named(tensors, _TARGET_NAMES)
    if not found and len(tensors) == 2 and _named(tensors, ("image", "images")):
        found = _named(tensors, _MASK_NAMES)
    if not found and len({path[:1] for path in tensors}) == 2 and _under(batch, 0):  # a pair, beside any text
        found = _under(batch, 1)
    return found[0] if len(found) == 1 else None


def find_inputs(batch: Any, keys: Key | list[Key] | None, target: Path | None = None) -> list[Path]:
    """Return where the inputs are: all the tensors in the entries named, or in the usual one."""
    if keys == []:
        raise InputError("input_key is an empty list. Name the entries that hold the inputs, or leave it out.")
    if keys is not None:
        groups = [_under(batch, key) for key in (keys if isinstance(keys, list) else [keys])]
    elif isinstance(batch, Tensor):
        groups = [[()]]
    else:
        usual = [found for key in (*_INPUT_NAMES, 0) if (found := _under(batch, key))]
        usual = usual or [[path] for path in _named(tensors_in(batch), _INPUT_NAMES)]
        groups = [usual[0] if len(set(map(tuple, usual))) == 1 else []]
    paths = list(dict.fromkeys(path for group in groups for path in group if path != target))
    if not paths or not all(groups):
        raise ask_for("input_key", batch)
    return paths
