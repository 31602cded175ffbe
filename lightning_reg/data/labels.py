"""Numbering the labels of samples that do not come from class folders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.data.splits import Index, consecutive_rows


class Inputs(list[Any]):
    """A list that `remembered` knows by its identity, not by its items."""


def read_pair(dataset: Any, row: int) -> tuple[Any, Any]:
    """Return a `Dataset`'s input and its label, as a plain value."""
    item = dataset[row]
    if not isinstance(item, Sequence) or len(item) != 2:
        raise InputError(f"A Dataset has to give (input, label) pairs, got a {type(item).__name__}.")
    x, y = item
    if np.size(y) != 1 if not hasattr(y, "numel") else y.numel() != 1:
        raise InputError(f"A Dataset has to give one label for each sample, got shape {tuple(np.shape(y))}.")
    return x, y.item() if hasattr(y, "item") else y


def length_of(dataset: Any) -> int:
    if not hasattr(dataset, "__len__") or type(dataset).__getitem__ is Dataset.__getitem__:
        raise InputError(f"{type(dataset).__name__} cannot be split: it needs `__len__` and `__getitem__`.")
    return len(dataset)


def read_datasets(given: dict[str, Any], group: str | None = None, numbers: bool = False) -> tuple[Inputs, Index]:
    """Read each split's Dataset into memory. Its labels are classes, or with `numbers` values to regress on."""
    if group or any(isinstance(source, str | Path) for source in given.values()):
        raise ArgumentError("group" if group else "path", "needs every split to be given as a path.")
    pairs = [read_pair(dataset, row) for dataset in given.values() for row in range(length_of(dataset))]
    labels = [label for _, label in pairs]
    targets, classes = (
        (np.array(labels, np.float32)[:, None], None)
        if numbers
        else number_labels(labels, getattr(given["train"], "classes", None))
    )
    sizes = {split: len(dataset) for split, dataset in given.items()}
    return Inputs(x for x, _ in pairs), Index(targets, classes, consecutive_rows(sizes))


def number_labels(labels: Sequence[Any], names: Sequence[Any] | None = None) -> tuple[np.ndarray, list[str]]:
    """Return class numbers and class names. Labels that are class numbers already keep them."""
    values = np.asarray(labels)
    if values.dtype.kind in "iu" and len(values) and values.min() >= 0 and values.max() < max(len(values), 10_000):
        count = int(values.max()) + 1
        named = names is not None and len(names) >= count
        return values.astype(np.int64), list(map(str, names if named and names else range(count)))
    classes, numbers = np.unique(values, return_inverse=True)
    return numbers.astype(np.int64), list(map(str, classes))
