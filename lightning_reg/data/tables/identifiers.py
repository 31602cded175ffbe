"""Columns that name the rows. In a sorted file a running number would give the target away."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from lightning_reg.data.names import is_named_like_an_id
from lightning_reg.data.tables.table import Table, decoded


def is_identifier(table: Table, name: str) -> bool:
    if not is_named_like_an_id(name):
        return False
    if (numbers := table.floats(name)) is not None and (numbers[1:] > numbers[:-1]).all():  # the usual case, quickly
        return not np.isnan(numbers[0])
    values = decoded(table.column(name)).drop_null()
    return len(values) > len(table) / 2 and len(pc.unique(values)) == len(values)


def identifiers_in(parts: Iterable[Table], known: list[str]) -> Iterator[tuple[Table, dict[str, list[str]]]]:
    """Add to each part the cells to copy to its predictions: of the `known` identifiers, or else of its own."""
    names = None
    for table in parts:
        if names is None:
            names = [table.spelling(name) for name in known if name in table]
            names = names or [name for name in table.columns if is_identifier(table, name)]
        yield table, {name: table.cells(name).by_row() for name in names}
