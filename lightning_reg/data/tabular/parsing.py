"""From the files of a tabular data set to its samples: which columns are features, and what each holds."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_reg.data import digests
from lightning_reg.data.labels import read_datasets, read_pair
from lightning_reg.data.names import is_unnamed
from lightning_reg.data.notes import listed, note
from lightning_reg.data.paths import Opening
from lightning_reg.data.splits import Index, group_rows
from lightning_reg.data.tables.dates import as_days, holds_dates, holds_times
from lightning_reg.data.tables.header import Sought
from lightning_reg.data.tables.identifiers import is_identifier
from lightning_reg.data.tables.labelled import Target, label_tables
from lightning_reg.data.tables.numbers import as_numbers, decimal_point, holds_numbers
from lightning_reg.data.tables.sources import read_table
from lightning_reg.data.tables.table import Cells, Table, plain
from lightning_reg.data.tabular.encoder import TabularEncoder
from lightning_reg.data.threads import in_threads


@dataclass
class Reading:
    target: Target
    opening: Opening
    header: list[str] | None
    group: str | None
    date_format: str | None
    categorical: list[str]
    drop: list[str]
    keep: list[str]


@dataclass
class Parsed:
    index: Index
    reason: str  # for the task
    layout: TabularEncoder  # knows the columns, and need not be fitted
    continuous: np.ndarray
    categorical: dict[str, Cells]


def parse(given: dict[str, Any], how: Reading, layout: TabularEncoder | None) -> Parsed:
    """Read every split. A trained model's `layout` says how to read the columns; otherwise the training file does."""
    if isinstance(given["train"], Dataset):
        return _parse_datasets(given, how)
    sought = Sought([how.target.column], how.header)
    tables = {split: read_table(source, sought, how.opening) for split, source in given.items()}
    labelled = label_tables(tables, how.target)
    train, count = labelled.tables["train"], len(labelled.index.targets)
    set_aside = [train.spelling(name) for name in (how.target.column, how.group, *how.drop) if name]
    features, identifiers = _features(train, set_aside, how, layout)
    layout = layout or _lay_out(train, features, identifiers, how)
    labelled.note_unused([*layout.columns, *(train.columns.keys() - features)], "training had no such column")

    parts = [layout.measures(table, how.opening) for table in labelled.tables.values()]
    measures = parts[0] if len(parts) == 1 else {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
    categorical = dict(zip(layout.categories, in_threads(labelled.cells, layout.categories), strict=True))

    def digests_of(name: str) -> np.ndarray:
        if name in measures:
            return digests.of_numbers(measures[name])
        return categorical[name].spread(digests.of_texts(categorical[name].texts))  # type: ignore[arg-type]

    labelled.index.digests = digests.of_rows(map(digests_of, sorted(layout.columns, key=plain)), count)
    labelled.index.groups = group_rows(labelled.index.digests, labelled.named_groups(how.group))
    return Parsed(labelled.index, labelled.reason, layout, layout.continuous(measures, count), categorical)


def _features(
    train: Table, set_aside: list[str], how: Reading, layout: TabularEncoder | None
) -> tuple[list[str], list[str]]:
    """Return the columns to learn from and those that name the rows, and note all that are left out."""
    asked = {train.spelling(name) for name in (*how.keep, *how.categorical)}
    if layout:
        asked |= set(map(train.spelling, layout.columns))
    features, identifiers, unnamed, empty = (list[str]() for _ in range(4))
    for name in (name for name in train.columns if name not in set_aside):
        if name in asked:
            features.append(name)
        elif train.columns[name].null_count == len(train):
            empty += [] if is_unnamed(name) else [name]
        elif is_identifier(train, name):
            identifiers.append(name)
        else:
            (unnamed if is_unnamed(name) else features).append(name)
    for names, why in ((identifiers, "they are identifiers"), (unnamed, "they have no name")):
        if names:
            note(f"The column(s) {listed(names)} are left out, as {why}. data.keep makes features of them.")
    if empty:
        note(f"The column(s) {listed(empty)} are left out, as they are empty.")
    return features, [*identifiers, *(name for name in set_aside[1:] if is_identifier(train, name))]


def _lay_out(train: Table, features: list[str], identifiers: list[str], how: Reading) -> TabularEncoder:
    decimal = decimal_point(train) or how.target.decimal
    layout = TabularEncoder([], {}, {}, how.target.decimal or decimal, how.header, identifiers=identifiers)
    layout.exact, layout.delimiter = True, train.delimiter
    categorical = set(map(train.spelling, how.categorical))
    for name in features:
        if name in categorical:
            layout.categories[name] = []
        elif holds_dates(train, name, how.date_format):
            layout.dates[name] = as_days(train, name, how.date_format)[1]
        elif holds_times(train, name):
            layout.times.append(name)
        elif holds_numbers(train, name):
            numbers = as_numbers(train, name, decimal)
            layout.numbers.append(name)
            layout.units[name], layout.currencies[name] = numbers.unit, numbers.currency
        else:
            layout.categories[name] = []
    return layout


def unfitted(layout: TabularEncoder) -> TabularEncoder:
    """Return a copy that can be fitted. Runs on other splits share the layout."""
    return replace(layout, categories={}, mean=[], std=[], bin_edges=[], flagged=[], cased=[])


def _parse_datasets(given: dict[str, Any], how: Reading) -> Parsed:
    task = how.target.task
    regression = task == "regression" if task else isinstance(read_pair(given["train"], 0)[1], float)
    inputs, index = read_datasets(given, how.group, numbers=regression)
    continuous = np.stack([np.asarray(row, np.float64).ravel() for row in inputs])
    index.groups = group_rows(digests.of_rows(map(digests.of_numbers, continuous.T), len(continuous)), None)
    encoder = TabularEncoder(how.header or [f"x{place}" for place in range(continuous.shape[1])], {}, {})
    reason = "as was asked" if task else f"the targets are {'floats' if regression else 'not floats'}"
    return Parsed(index, reason, encoder, continuous, {})
