"""From the files of a text or tabular data set to one index: targets, classes, and rows that belong together."""

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.data.cells import MISSING, MISSING_NUMBER, as_numbers, holds_numbers
from lightning_reg.data.splits import Index, consecutive_rows
from lightning_reg.data.table_files import Table, plain

Task = Literal["classification", "regression"]

_MOST_INTEGER_CLASSES = 12
_TOTALS = ("total", "totals", "grand total", "sum")
# With fewer distinct rows than this, repeats are in the nature of the data, and no split could keep them apart.
_FEWEST_DISTINCT_ROWS = 30


@dataclass
class Labelled:
    tables: dict[str, Table]  # by split, without the rows that have no target
    index: Index
    reason: str  # for the task

    def column(self, name: str) -> list[str]:
        return [cell for table in self.tables.values() for cell in table.column(name)]


def label_tables(
    tables: dict[str, Table], target: str, task: Task | None, renamed: Mapping[str, str], decimal: str | None = None
) -> Labelled:
    tables = {split: _with_target(table, target, renamed) for split, table in tables.items()}
    reason = "as was asked"
    if task is None:
        task, reason = _infer_task(tables["train"], target, decimal)
    rows = consecutive_rows({split: len(table) for split, table in tables.items()})
    if task == "regression":
        values = np.concatenate([as_numbers(table, target, decimal) for table in tables.values()])
        if not np.isfinite(values).all():
            raise ArgumentError("target", f"{target!r} has values that are not finite numbers.")
        if np.abs(values.astype(np.float32) - values).max() > 1e-3 * values.std() > 0:
            raise ArgumentError(
                "target", f"{target!r} varies too little around {values.mean():.6g} for float32. Subtract that from it."
            )
        return Labelled(tables, Index(values.astype(np.float32)[:, None], None, rows), reason)

    spellings: dict[str, str] = {}
    for label, _ in Counter(tables["train"].column(target)).most_common():
        spellings.setdefault(_label_key(label), label)
    for key in (key for key in spellings if key.endswith(".") and key[:-1] in spellings):
        raise ArgumentError(
            "labels",
            f"{spellings[key]!r} and {spellings[key[:-1]]!r} may be one class. Rename one, here or in the file.",
        )
    numeric = all(key.lstrip("-").isdecimal() for key in spellings)
    if not numeric and len(spellings) > _MOST_INTEGER_CLASSES and holds_numbers(list(spellings.values())):
        raise ArgumentError(
            "task", f"{target!r} holds {len(spellings)} different decimal numbers. Set it to regression."
        )
    keys = sorted(spellings, key=int if numeric else str)
    if not 2 <= len(keys) <= max(20, 0.9 * len(tables["train"])):
        raise ArgumentError(
            "target",
            f"{target!r} has {len(keys)} different value(s) in {len(tables['train'])} rows, so it does not hold "
            "classes.",
        )
    numbers = {key: number for number, key in enumerate(keys)}
    targets = []
    for table in tables.values():
        cells = table.column(target)
        known = {label: numbers.get(_label_key(label)) for label in dict.fromkeys(cells)}
        for label in (label for label, number in known.items() if number is None):
            raise InputError(
                f"{table.where(cells.index(label), target)}: training has no label {label!r}. "
                f"{suggest(label, spellings.values())} Rename labels with data.labels: {{OLD: NEW}}."
            )
        targets += [known[label] for label in cells]
    classes = keys if numeric else [spellings[key] for key in keys]
    return Labelled(tables, Index(np.array(targets, np.int64), classes, rows), reason)


def _label_key(label: str) -> str:
    whole, _, fraction = label.replace(",", ".").partition(".")
    return whole if whole.lstrip("-").isdecimal() and fraction in ("0", "00") else plain(label)


def _with_target(table: Table, target: str, renamed: Mapping[str, str]) -> Table:
    name, (*above, last) = next(iter(table.columns.items()))
    if plain(last).rstrip(":") in _TOTALS and last not in above:
        raise InputError(
            f"{table.where(len(above), name)}: {last!r} marks a row of totals, which is not a sample. Remove it."
        )
    cells = table.column(target)
    gaps = MISSING_NUMBER if holds_numbers(cells) else MISSING
    kept = [row for row, cell in enumerate(cells) if cell in renamed or cell.casefold() not in gaps]
    if not kept:
        raise ArgumentError("target", f"{target!r} has no value in any row of {table.name}.")
    if len(kept) < len(cells):
        first = min(set(range(len(cells))) - set(kept))
        warnings.warn(
            f"{len(cells) - len(kept)} row(s) without a target are left out, such as {table.where(first, target)}.",
            stacklevel=1,
        )
        table = table.take(kept)
    table.columns[table.spelling(target)] = [renamed.get(cell, cell) for cell in table.column(target)]
    return table


def _infer_task(table: Table, target: str, decimal: str | None) -> tuple[Task, str]:
    if not holds_numbers(table.column(target)):
        return "classification", f"{target!r} holds names"
    values = np.unique(as_numbers(table, target, decimal))
    if len(values) <= _MOST_INTEGER_CLASSES and (values % 1 == 0).all():
        return (
            "classification",
            f"{target!r} holds {len(values)} different whole numbers (set data.task to change that)",
        )
    return "regression", f"{target!r} holds {len(values)} different numbers (set data.task to change that)"


def group_rows(contents: Sequence[Hashable], groups: Sequence[str] | None) -> np.ndarray | None:
    """Number the rows so that those with the same contents, or in the same named group, share a number."""
    same = _numbered(contents)
    if same.max() + 1 < _FEWEST_DISTINCT_ROWS:
        return None if groups is None else _numbered(list(map(plain, groups)))
    if groups is None:
        return same
    from scipy.sparse import coo_array, csgraph

    named = _numbered(list(map(plain, groups)))
    size = named.max() + same.max() + 2
    links = coo_array((np.ones(len(same)), (named, same + named.max() + 1)), shape=(size, size))
    joined = csgraph.connected_components(links, directed=False)[1][named]
    # Common rows, such as a text that says "yes", can chain most groups into one. Then the named groups come first.
    return joined if np.bincount(joined).max() <= max(len(joined) / 2, np.bincount(named).max()) else named


def _numbered(values: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])
