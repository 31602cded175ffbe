"""Excel and OpenDocument workbooks. Sheets with the same columns are one table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lightning_reg.core.errors import ArgumentError, InputError, first_line, suggest
from lightning_reg.data.notes import listed, note
from lightning_reg.data.tables.header import SEARCHED_ROWS, Sought, accept, best_header, only_samples
from lightning_reg.data.tables.table import Table, as_text, plain
from lightning_reg.data.tables.typed import from_values

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(path: Path, sought: Sought, sheet: str | None, joins_sheets: bool) -> Iterator[Table]:
    """Yield a table for each sheet that is used."""
    label = repr(str(path))
    sheets, hidden = _read_sheets(path)
    if sheet is not None:
        chosen = {name: rows for name, rows in sheets.items() if plain(name) == plain(sheet)}
        if not chosen:
            raise ArgumentError("sheet", f"{label} has no sheet {sheet!r}. {suggest(sheet, sheets)}")
        sheets = chosen
    tops = {name: [list(map(as_text, row)) for row in rows[:SEARCHED_ROWS]] for name, rows in sheets.items()}
    headers = {name: best_header(rows, sought) for name, rows in tops.items()}
    if not headers:
        raise InputError(f"{label} is empty.")
    best = max(headers, key=lambda name: (headers[name].fit[0], name not in hidden, headers[name].fit[1]))
    keys = {name: set(map(plain, filter(None, header.cells))) for name, header in headers.items()}
    joined = [name for name in sheets if joins_sheets and name not in hidden and keys[name] == keys[best]]
    used = joined if best in joined and headers[best].fit[0] else [best]
    for name in used:
        accept(headers[name], tops[name], sought, f"{label}, sheet {name!r}," if len(sheets) > 1 else label)
    if len(used) > 1:
        note(f"The sheets {listed(used)} of {label} have the same columns, and are read as one table.")
    if unused := [name for name in sheets if name not in used]:
        note(
            f"Of {label} the sheet(s) {listed(unused)} are left out: they are hidden, or have other columns than "
            f"{best!r}. data.sheet, or for predict --sheet, chooses one."
        )
    for name in used:
        # A stray cell far below the table brings a million blank rows with it.
        rows, start = sheets[name], headers[name].first_row
        if filled := [place for place in range(start, len(rows)) if rows[place].count("") < len(rows[place])]:
            cells = map(from_values, zip(*(rows[place] for place in filled), strict=True))
            columns = dict(zip(headers[name].names, cells, strict=True))
            yield only_samples(Table(label, columns, np.array(filled) + 1, np.full(len(filled), name, object)))


def _read_sheets(path: Path) -> tuple[dict[str, list[list[Any]]], set[str]]:
    """Return the rows of the sheets that have any, and the names of the hidden ones."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            listing = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            knows_merges = path.suffix.lower() != ".ods"
            sheets = {entry.name: _rows(book, entry.name, knows_merges) for entry in listing}
    except (CalamineError, OSError) as error:
        raise InputError(f"{str(path)!r} is not a workbook, or is damaged: {first_line(error)}") from None
    hidden = {sheet.name for sheet in listing if sheet.visible != SheetVisibleEnum.Visible}
    return {name: rows for name, rows in sheets.items() if rows}, hidden


def _rows(book: CalamineWorkbook, name: str, knows_merges: bool) -> list[list[Any]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
    if not (rows := sheet.to_python()) or not sheet.start:
        return []
    top, left = sheet.start
    rows[:0] = [[""] * len(rows[0]) for _ in range(top)]  # so that the rows keep their numbers
    # A cell that is merged over several rows holds for each of them.
    for (first, column), (last, _) in sheet.merged_cell_ranges if knows_merges else ():
        if 0 <= column - left < len(rows[0]):
            for row in rows[first + 1 : last + 1]:
                row[column - left] = rows[first][column - left]
    return rows
