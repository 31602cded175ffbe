"""From a file, a data frame or a list of mappings to tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.data.paths import Opening, existing, suffix_of
from lightning_reg.data.tables import workbooks
from lightning_reg.data.tables.delimited import read_delimited
from lightning_reg.data.tables.header import Sought
from lightning_reg.data.tables.table import Table
from lightning_reg.data.tables.totals import refuse_totals
from lightning_reg.data.tables.typed import read_frame, read_json, read_parquet, read_records

_STREAMED_ROWS = 65_536


def read_table(source: Any, sought: Sought, opening: Opening) -> Table:
    return Table.joined(list(read_parts(source, sought, opening, size=None)))


def read_parts(source: Any, sought: Sought, opening: Opening, size: int | None = _STREAMED_ROWS) -> Iterator[Table]:
    """Yield a table in parts, so that a file of any length takes little memory."""
    label = repr(str(source)) if isinstance(source, str | Path) else "The table"
    sums: dict[str, float] = {}
    is_empty = True
    for table in _parts(source, sought, opening, size, label):
        if len(table):
            table.name, is_empty = label, False
            refuse_totals(table, sums if table.sheets is None else {})
            yield table
    if is_empty:
        raise InputError(f"{label} has no rows below its header.")


def _parts(source: Any, sought: Sought, opening: Opening, size: int | None, label: str) -> Iterator[Table]:
    if not isinstance(source, str | Path):
        if hasattr(type(source), "collect") or (getattr(source, "ndim", 2) == 1 and hasattr(source, "iloc")):
            raise InputError(f"A {type(source).__name__} is no table. Give a data frame, or a list of mappings.")
        if hasattr(source, "__arrow_c_stream__") or hasattr(source, "iloc"):
            return iter([read_frame(source, label)])
        return read_records(enumerate(source, start=1), label, size)
    path, suffix = existing(source), suffix_of(source)
    if path.is_dir():
        raise ArgumentError("path", f"{label} is a folder. Give a CSV, TSV, JSON or Parquet file, or a workbook.")
    if suffix in workbooks.SUFFIXES:
        return workbooks.read_workbook(path, sought, opening.sheet, opening.joins_sheets)
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, size)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(path, opening.encoding, size)
    return read_delimited(path, sought, opening.encoding)
