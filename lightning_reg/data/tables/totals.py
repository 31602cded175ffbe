"""Telling a last row of totals from a sample."""

import re

import numpy as np

from lightning_reg.core.errors import InputError
from lightning_reg.data.names import is_named_like_an_id
from lightning_reg.data.tables.table import Table, as_text, plain
from lightning_reg.data.threads import in_threads

_LABEL = re.compile(r"((grand|sub) ?)?totals?|sum|summe|gesamt(summe)?|totale|totaal|average|mean")
_FEWEST_TERMS, _SURE_TERMS = 3, 10


def refuse_totals(table: Table, sums: dict[str, float]) -> None:
    """Refuse a last row that is named as a total, or that adds up its columns.

    `sums` holds each column's sum over the earlier parts of the same table, and is brought up to date.
    """
    counts = in_threads(lambda name: _terms_added_up(table, name, sums), table.columns)  # this casts every column
    terms = {name: count for name, count in zip(table.columns, counts, strict=True) if count}
    first = next((name for name in table.columns if _last_cell(table, name)), "")
    is_labelled = bool(first and _LABEL.fullmatch(plain(_last_cell(table, first)).rstrip(":")))
    if len(terms) > 1 or sum(terms.values()) >= _SURE_TERMS or (is_labelled and _stands_out(table, first)):
        name = first if is_labelled else next(iter(terms))
        raise InputError(
            f"{table.where(len(table) - 1, name)}: {_last_cell(table, name)!r} marks a row of totals, "
            "which is not a sample. Remove it."
        )


def _last_cell(table: Table, name: str) -> str:
    return as_text(table.columns[name][-1].as_py())


def _terms_added_up(table: Table, name: str, sums: dict[str, float]) -> int:
    """Return how many values the last cell is the sum of, or 0 if it is not, or could be by chance."""
    values = table.any_floats(name)
    if values is None or np.isinf(values).any():
        return 0
    above, last = values[:-1], values[-1]
    total = sums.get(name, 0.0) + float(above.sum(where=~np.isnan(above)))
    sums[name] = total + float(np.nan_to_num(last))
    if not abs(last - total) <= 1e-9 * abs(total):
        return 0
    sizes = np.abs(above[np.nan_to_num(above) != 0])
    is_telling = len(sizes) >= _FEWEST_TERMS and (abs(last) > sizes.max() > -np.nanmin(above) or last % 1)
    return len(sizes) if is_telling else 0


def _stands_out(table: Table, name: str) -> bool:
    """A sample may be named "Total" too. A total stands among identifiers, or has a gap where samples have none."""
    if len(table) < 2 or table.cells(name).first_row(_last_cell(table, name)) < len(table) - 1:
        return False
    has_a_gap = any(not column[-1].is_valid and column.null_count < len(table) / 2 for column in table.columns.values())
    return is_named_like_an_id(name) or (has_a_gap and len(table) > _FEWEST_TERMS)
