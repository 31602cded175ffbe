"""Columns that name the rows. In a sorted file a running number would give the target away."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from lightning_reg.data.names import is_named_like_an_id, is_unnamed, words_in
from lightning_reg.data.tables.table import Table, decoded, plain

_DIFFERENT = 0.95  # of the values. A few rows that were entered twice do not make a feature of it


def is_identifier(table: Table, name: str) -> bool:
    if not is_named_like_an_id(name):
        return False
    numbers = table.floats(name)
    if numbers is not None and (numbers > np.floor(numbers)).any() and not is_unnamed(name):
        return False  # a measurement, such as that of the gas NO
    if numbers is not None and (numbers[1:] > numbers[:-1]).all():  # the usual case, quickly
        return not np.isnan(numbers[0])
    values = decoded(table.column(name))
    sheets = [values] if table.sheets is None else [values.filter(table.sheets == own) for own in set(table.sheets)]
    different = sum(len(pc.unique(sheet.drop_null())) for sheet in sheets)  # each sheet may count from 1
    return values.null_count < len(table) / 2 and different >= _DIFFERENT * (len(table) - values.null_count)


def identifiers_in(
    parts: Iterable[Table], known: Sequence[str], features: Sequence[str]
) -> Iterator[tuple[Table, dict[str, list[str]]]]:
    """Add to each part the cells to copy to its predictions: of the `known` identifiers, or else of its own."""
    names, used = None, set(map(plain, features))
    for table in parts:
        if names is None:
            names = [table.spelling(name) for name in known if name in table] or [
                name
                for name in table.columns
                if is_identifier(table, name) or (plain(name) not in used and "id" in words_in(name))
            ]
        yield table, {name: table.cells(name).by_row() for name in names}
