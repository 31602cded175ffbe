"""From the files of a text or tabular data set to one index: targets and classes."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.data.notes import listed, note
from lightning_reg.data.splits import Index, consecutive_rows
from lightning_reg.data.tables.numbers import as_numbers, decimal_point, holds_numbers
from lightning_reg.data.tables.spellings import meant_spellings
from lightning_reg.data.tables.table import MISSING, MISSING_NUMBER, TEXT, Cells, Table, plain

Task = Literal["classification", "regression"]

_MOST_INTEGER_CLASSES = 12
_ROWS_A_CLASS = 20  # on average, for a class of one row to be odd
_LONGEST_CODE = 2  # letters. "Yes" and "yes" are one class, "A" and "a" may be two


@dataclass
class Target:
    column: str
    task: Task | None
    renamed: Mapping[str, str]
    decimal: str | None = None
    exact: bool = True  # false for a run of format 1, whose classes never differ by letter case alone


@dataclass
class Labelled:
    tables: dict[str, Table]  # by split, without the rows that have no target
    index: Index
    reason: str  # for the task

    def cells(self, name: str) -> Cells:
        return Cells.joined([table.cells(name) for table in self.tables.values()])

    def named_groups(self, name: str | None) -> np.ndarray | None:
        if name is None:
            return None
        cells, numbers = self.cells(name), dict[str, int]()
        return cells.spread([numbers.setdefault(plain(text), len(numbers)) for text in cells.texts])

    def note_unused(self, used: list[str], why: str) -> None:
        keys = set(map(plain, used))
        for table in self.tables.values():
            filled = (name for name, column in table.columns.items() if column.null_count < len(table))
            if unused := [name for name in filled if plain(name) not in keys]:
                note(f"Of {table.name} the column(s) {listed(unused)} are left out, as {why}.")


def label_tables(tables: dict[str, Table], target: Target) -> Labelled:
    tables = {split: _with_target(table, target) for split, table in tables.items()}
    task, reason = (target.task, "as was asked") if target.task else _infer_task(tables["train"], target)
    rows = consecutive_rows({split: len(table) for split, table in tables.items()})
    if task == "regression":
        return Labelled(tables, Index(_values(tables, target), None, rows), reason)
    return Labelled(tables, Index(*_class_numbers(tables, target), rows), reason)


def _numbers(table: Table, target: Target) -> np.ndarray:
    return as_numbers(table, target.column, decimal_point(table) or target.decimal, target.exact).values


def _values(tables: dict[str, Table], target: Target) -> np.ndarray:
    values = np.concatenate([_numbers(table, target) for table in tables.values()])
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if not np.isfinite(narrow).all():
        raise ArgumentError("target", f"{target.column!r} has values that are not finite numbers.")
    if np.abs(narrow - values).max() > 1e-3 * values.std() > 0:
        raise ArgumentError(
            "target",
            f"{target.column!r} varies too little around {values.mean():.6g} for float32. Subtract that from it.",
        )
    return narrow[:, None]


def _class_numbers(tables: dict[str, Table], target: Target) -> tuple[np.ndarray, list[str]]:
    train, name = tables["train"], target.column
    counts = Counter(train.cells(name).counts())
    key = _key_for(counts, target)
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(key(label), label)
    for dotted in (dotted for dotted in spellings if dotted.endswith(".") and dotted[:-1] in spellings):
        raise ArgumentError(
            "labels",
            f"{spellings[dotted]!r} and {spellings[dotted[:-1]]!r} may be one class. Rename one, here or in the file.",
        )
    numeric = all(label.removeprefix("-").isdecimal() for label in spellings)
    if not numeric and len(spellings) > _MOST_INTEGER_CLASSES and holds_numbers(train, name):
        raise ArgumentError("task", f"{name!r} holds {len(spellings)} different decimal numbers. Set it to regression.")
    keys = sorted(spellings, key=int if numeric else str)
    if not 2 <= len(keys) <= max(20, 0.9 * len(train)):
        raise ArgumentError(
            "target", f"{name!r} has {len(keys)} different value(s) in {len(train)} rows, so it does not hold classes."
        )
    if (lone := [text for text in spellings.values() if counts[text] == 1]) and len(train) >= _ROWS_A_CLASS * len(keys):
        note(f"The class(es) {listed(lone)} have one row each. If that is a slip, mend it or use data.labels.")
    numbers = {label: number for number, label in enumerate(keys)}
    targets = []
    for table in tables.values():
        cells = table.cells(name)
        for label in (label for label in cells.texts if key(label) not in numbers):
            raise InputError(
                f"{table.where(cells.first_row(label), name)}: training has no label {label!r}. "
                f"{suggest(label, spellings.values())} Rename labels with data.labels: {{OLD: NEW}}."
            )
        targets.append(cells.spread([numbers[key(label)] for label in cells.texts], np.int64))
    return np.concatenate(targets), keys if numeric else [spellings[label] for label in keys]


def _key_for(counts: Mapping[str, int], target: Target) -> Callable[[str], str]:
    """Return what tells the classes apart: the label as it is, or without its letter case."""
    meant = meant_spellings(counts, _label_key) if target.exact else []
    if not meant:
        return _label_key
    is_a_word = len(meant[0]) > _LONGEST_CODE and all(
        t in (t.lower(), t.upper(), t.capitalize(), t.title()) for t in meant
    )
    if is_a_word and len(set(map(_label_key, counts))) > 1:
        note(f"The labels {listed(meant)} are taken for one class. data.labels gives them different names.")
        return _label_key
    note(f"The labels {listed(meant)} are taken for different classes. data.labels gives them one name.")
    return str


def _label_key(label: str) -> str:
    whole, _, fraction = label.replace(",", ".").partition(".")
    return whole if whole.lstrip("-").isdecimal() and fraction in ("0", "00") else plain(label)


def _with_target(table: Table, target: Target) -> Table:
    name, renamed = table.spelling(target.column), target.renamed
    if not renamed and (values := table.floats(name)) is not None and holds_numbers(table, name):
        is_gap = np.isnan(values)
    else:
        cells = table.cells(name)
        gaps = MISSING_NUMBER if holds_numbers(table, name) else MISSING
        is_gap = cells.spread([text not in renamed and text.casefold() in gaps for text in cells.texts])
        if renamed:
            labels = pa.array([renamed.get(text, text) for text in cells.texts], TEXT).take(cells.places)
            table = replace(table, columns=table.columns | {name: labels})
    if is_gap.all():
        raise ArgumentError("target", f"{target.column!r} has no value in any row of {table.name}.")
    if not is_gap.any():
        return table
    note(f"{is_gap.sum()} row(s) without a target are left out, such as {table.where(int(is_gap.argmax()), name)}.")
    return table.take(np.flatnonzero(~is_gap))


def _infer_task(table: Table, target: Target) -> tuple[Task, str]:
    name = target.column
    if not holds_numbers(table, name):
        return "classification", f"{name!r} holds names"
    values = np.unique(_numbers(table, target))
    if len(values) <= _MOST_INTEGER_CLASSES and (values % 1 == 0).all():
        return "classification", f"{name!r} holds {len(values)} different whole numbers (set data.task to change that)"
    return "regression", f"{name!r} holds {len(values)} different numbers (set data.task to change that)"
