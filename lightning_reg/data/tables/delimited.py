"""CSV and TSV files, a stretch at a time.

Arrow splits the stretches in which each line is one regular row. The others go through Python's `csv`, which counts
lines and is strict about quotes, where Arrow would let a stray one swallow rows.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lightning_reg.core.errors import InputError
from lightning_reg.data.paths import open_text
from lightning_reg.data.tables.header import SEARCHED_ROWS, Header, Sought, accept, best_header, only_samples
from lightning_reg.data.tables.table import TEXT, Table, stripped

MAX_CELL_CHARACTERS = 10_000_000
_DELIMITERS = ",;\t|"
_STRETCH = 2**24  # characters
_BLOCK, _BLOCK_A_COLUMN = 2**20, 2**11  # bytes for one of Arrow's threads
_SURELY_ROWS = 5  # lines in one cell

Record = tuple[list[str], list[str]]  # a row's cells, and the lines that it was read from


def read_delimited(path: Path, sought: Sought, encoding: str) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    label = repr(str(path))
    with open_text(path, encoding) as file:
        top = [line.lstrip("\ufeff") for line in islice(file, SEARCHED_ROWS)]
        readings = {delimiter: _top_rows(top, delimiter) for delimiter in _DELIMITERS}
        headers = {delimiter: best_header(rows, sought) for delimiter, (rows, _) in readings.items()}
        delimiter = max(headers, key=lambda delimiter: headers[delimiter].fit)
        rows, starts = readings[delimiter]
        accept(headers[delimiter], rows, sought, label)
        start = starts[headers[delimiter].first_row]
        _name_the_row_names(headers[delimiter], rows, top[start:])
        body = _Body(file, label, delimiter, headers[delimiter], line=start + 1)
        text = "".join(top[start:])
        while text := "".join([text, file.read(_STRETCH), file.readline()]):
            yield only_samples(body.split(text if text.endswith("\n") else f"{text}\n"))
            text = ""


def _top_rows(lines: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows, and the number of lines ahead of each."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, starts = [], [0]
    try:
        for cells in reader:
            rows.append([cell.strip() for cell in cells])
            starts.append(reader.line_num)
    except csv.Error:
        pass  # a cell beyond the limit, which is reported when its row is read
    return rows, starts


def _name_the_row_names(header: Header, rows: list[list[str]], lines: list[str]) -> None:
    """R writes each row's name in quotes ahead of its cells, and nothing for those in the header."""
    below = rows[header.first_row :]
    if below and all(len(row) == len(header.cells) + 1 for row in below) and all(line[0] == '"' for line in lines):
        header.cells = ["", *header.cells] if any(row[-1] for row in below) else header.cells


class _Body:
    """The lines below the header."""

    def __init__(self, file: TextIO, label: str, delimiter: str, header: Header, line: int) -> None:
        self._file, self._label, self._delimiter, self._line = file, label, delimiter, line
        self._names = header.names
        self._width = max(place for place, cell in enumerate(header.cells) if cell) + 1
        self._quoting = True

    def split(self, text: str) -> Table:
        columns, lines = self._by_arrow(text) or self._by_python(text)
        return Table(
            self._label, dict(zip(self._names, map(stripped, columns), strict=True)), lines, None, self._delimiter
        )

    def _by_arrow(self, text: str) -> tuple[list[pa.Array], np.ndarray] | None:
        # In a lone column, Arrow cannot tell an empty cell in quotes from a blank line.
        if self._quoting and '"' in text and (len(self._names) == 1 or not self._quotes_are_regular(text)):
            return None
        try:
            rows = arrow_csv.read_csv(
                pa.py_buffer(text.encode()),
                arrow_csv.ReadOptions(
                    column_names=self._names, block_size=max(_BLOCK, _BLOCK_A_COLUMN * len(self._names))
                ),
                arrow_csv.ParseOptions(
                    delimiter=self._delimiter, quote_char=self._quoting and '"', ignore_empty_lines=False
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(self._names, TEXT), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        self._line += len(rows)
        return [column.combine_chunks() for column in rows.columns], np.arange(self._line - len(rows), self._line)

    def _quotes_are_regular(self, text: str) -> bool:
        end = f"{re.escape(self._delimiter)}\n"
        cell = f'"(?:[^"\n]|"")*"|[^"{end}]*'
        return pc.match_substring_regex(pa.scalar(text, TEXT), f"^(?:(?:{cell})[{end}])*$").as_py()

    def _by_python(self, text: str) -> tuple[list[pa.Array], np.ndarray]:
        lines = [f"{line}\n" for line in text.split("\n")[:-1]]
        try:
            records = self._records(lines)
        except InputError:
            if self._delimiter != "\t" or not self._quoting:
                raise
            self._quoting = False  # many programs write TSV without quoting, so that a quote is just text
            records = self._records(lines)
        rows, starts, count = [], [], len(self._names)
        for cells, own_lines in records:
            is_short = len(cells) < self._width and any(map(str.strip, cells))
            if is_short or any(map(str.strip, cells[count:])):
                raise InputError(
                    f"{self._label}, line {self._line}: {len(cells)} cells under a header of {self._width}. "
                    "Remove notes, and quote cells that hold the delimiter."
                )
            rows.append(["?"] if count == 1 and own_lines == ['""\n'] else cells[:count] + [""] * (count - len(cells)))
            starts.append(self._line)
            self._line += len(own_lines)
        return [pa.array(cells, TEXT) for cells in zip(*rows, strict=True)], np.array(starts)

    def _records(self, lines: list[str]) -> list[Record]:
        """Split `lines`, and add to them from the file until the last cell is closed."""

        def further() -> Iterator[str]:
            for line in self._file:
                lines.append(line)
                yield line

        quoting: Any = csv.QUOTE_MINIMAL if self._quoting else csv.QUOTE_NONE
        source = chain(lines.copy(), further())
        reader = csv.reader(source, delimiter=self._delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        records: list[Record] = []
        done = 0
        try:
            while done < len(lines):
                records.append((next(reader), lines[done : reader.line_num]))
                done = reader.line_num
        except csv.Error as error:
            raise self._stray_quote(done, str(error)) from None
        self._refuse_swallowed_rows(records)
        return records

    def _refuse_swallowed_rows(self, records: list[Record]) -> None:
        """Two stray quotes make one cell of all the rows between them."""
        ends = {(end, cells[end]) for cells, lines in records if cells and len(lines) == 1 for end in (0, -1)}
        ends -= {(0, ""), (-1, "")}
        done = 0
        for _, lines in records:
            rows = [line.rstrip("\n").split(self._delimiter) for line in lines] if len(lines) > 1 else []
            if rows and len(self._names) > 1 and all(len(row) == len(self._names) for row in rows):
                # Lines of prose may happen to have as many commas, but have spaces after them, and hold no labels.
                has_label = (-1, rows[0][-1]) in ends or (0, rows[-1][0]) in ends
                are_bare = len(rows) >= _SURELY_ROWS and all(cell[:1].strip() for row in rows for cell in row)
                if has_label or are_bare or self._delimiter == "\t":
                    raise self._stray_quote(done, f"it joins {len(rows)} rows into one")
            done += len(lines)

    def _stray_quote(self, offset: int, cause: str) -> InputError:
        return InputError(
            f"{self._label}, line {self._line + offset}: a quote is out of place ({cause}). "
            "Quote the cell, and double the quotes inside it."
        )
