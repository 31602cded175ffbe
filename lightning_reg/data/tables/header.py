"""Finding the header among the first rows of a file or a sheet, and the samples below it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.data.notes import note
from lightning_reg.data.tables.table import TEXT, Table, as_text, plain

SEARCHED_ROWS = 50
UNNAMED = "Unnamed: {}"  # as pandas names such a column, so both are treated alike

_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")


@dataclass
class Sought:
    """What tells the header: the row with the `wanted` names. `given` names the columns of a file without one."""

    wanted: Sequence[str]
    given: Sequence[str] | None = None


@dataclass
class Header:
    fit: tuple[int, ...]  # higher is better; it begins with 0 if the row is no header
    place: int
    cells: list[str]
    is_in_file: bool = True

    @property
    def names(self) -> list[str]:
        return [cell or UNNAMED.format(place) for place, cell in enumerate(self.cells)]

    @property
    def first_row(self) -> int:
        return self.place + self.is_in_file


def best_header(rows: list[list[str]], sought: Sought) -> Header:
    """Return the likeliest header. Its `fit` also compares delimiters and sheets, and passes over titles."""
    wanted, widths = set(map(plain, sought.wanted)), Counter(map(len, rows))
    candidates = [Header((0, 0, 0), 0, [])]
    for place, cells in enumerate(rows):
        found = len(wanted.intersection(map(plain, cells)))
        if found and not _is_a_sample(cells, rows, wanted):
            # Of rows with the names, the header is the fullest; of delimiters, the one that gives even rows.
            if not sought.given or found == len(wanted):
                candidates.append(Header((1 + found, sum(map(bool, cells[1:])), widths[len(cells)]), place, cells))
        elif sought.given and len(cells) == len(sought.given) and any(cells):
            candidates.append(Header((1, 0, widths[len(cells)]), place, list(sought.given), is_in_file=False))
        elif any(cells):
            candidates.append(Header((0, len(cells) > 1, widths[len(cells)]), place, cells))
    best = max(candidates, key=lambda header: header.fit)
    given = list(sought.given or ())
    if len(best.cells) == len(given) and set(map(plain, best.cells)) != set(map(plain, given)):
        best.cells = given  # they rename the columns of a header that has only some of them
    return best


def _is_a_sample(cells: list[str], rows: list[list[str]], wanted: set[str]) -> bool:
    """Whether a row with a wanted name holds only numbers, or the name is just a value that other rows have too."""
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    if numbers == sum(map(bool, cells)):
        return True
    places = [place for place, cell in enumerate(cells) if plain(cell) in wanted]
    others = [row for row in rows if len(row) == len(cells) and row != cells]
    return numbers > 0 and all(any(row[place] == cells[place] for row in others) for place in places)


def accept(header: Header, rows: list[list[str]], sought: Sought, label: str) -> None:
    """Refuse a row that is no header, and name the rows that stand above one."""
    if not header.cells:
        raise InputError(f"{label} is empty.")
    if not header.fit[0] and sought.given:
        raise ArgumentError("columns", f"gives {len(sought.given)} names, but no row of {label} has as many cells.")
    if not header.fit[0]:
        names = [cell for cell in header.cells if cell and not _NUMBER.fullmatch(cell) and cell != sought.wanted[0]]
        hint = suggest(sought.wanted[0], names, list_all=False) or (
            f"Its first row is {', '.join(header.cells)[:200]}. If it has no header, or one of numbers, add one "
            "with names, or train with data.columns."
        )
        raise InputError(f"{label} has no column {sought.wanted[0]!r}. {hint}")
    require_different(header.names, label)
    if titles := [next(filter(None, cells)) for cells in rows[: header.place] if any(cells)]:
        note(f"{len(titles)} line(s) above the table in {label} are left out, such as {titles[0][:60]!r}.")


def require_different(names: Sequence[str], label: str) -> None:
    counts = Counter(map(plain, names))
    if twin := next((name for name in names if counts[plain(name)] > 1), None):
        raise InputError(f"{label} has two columns named {twin!r}. Rename one.")


def only_samples(table: Table) -> Table:
    """Leave out blank rows, and the header where it comes again because files were joined."""
    columns = list(table.columns.values())
    unwanted = np.zeros(len(table), bool)
    if all(column.null_count for column in columns):
        unwanted = np.logical_and.reduce([_as_mask(column.is_null()) for column in columns])
    if len(columns) > 1 and len(table) and not "".join(as_text(column[0].as_py()) for column in columns).strip("-–—"):
        unwanted[0] = True  # a rule below the header
    named = {name: column for name, column in table.columns.items() if not name.startswith(UNNAMED.format(""))}
    if len(named) > 1 and (last := next(reversed(named))) and named[last].type == TEXT:
        for row in np.flatnonzero(_as_mask(pc.equal(named[last], last))).tolist():
            cells = (as_text(column[row].as_py()).lstrip("\ufeff") for column in named.values())
            unwanted[row] = all(plain(cell) == plain(name) for cell, name in zip(cells, named, strict=True))
    return table.take(np.flatnonzero(~unwanted)) if unwanted.any() else table


def _as_mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)
