"""Reading CSV, TSV, JSON Lines, Parquet and xlsx files as rows of text, under the names in their header."""

import csv
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.core.extras import require
from lightning_reg.data.folders import existing

MAX_CELL_CHARACTERS = 10_000_000
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50

Numbered = Iterator[tuple[int, list[str]]]


@dataclass
class Table:
    """Cells as text, stripped, by column."""

    name: str
    columns: dict[str, list[str]]
    lines: list[int]

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, name: str) -> list[str]:
        """Return a column, whatever its letter case and spacing."""
        return self.columns[self.spelling(name)]

    def spelling(self, name: str) -> str:
        found = [name] if name in self.columns else [own for own in self.columns if plain(own) == plain(name)]
        if not found:
            hint = f"Several are written [{name}]." if "," in name else suggest(name, self.columns)
            raise InputError(f"{self.name} has no column {name!r}. {hint}")
        return found[0]

    def where(self, row: int, column: str) -> str:
        return f"{self.name}, line {self.lines[row]}, column {column!r}"

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Table(self.name, columns, [self.lines[row] for row in rows])


def plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("\0", "").split())


def read_table(
    source: Any, wanted: Sequence[str], header: Sequence[str] | None = None, encoding: str = "utf-8-sig"
) -> Table:
    return next(read_chunks(source, wanted, header, encoding))


def read_chunks(
    source: Any,
    wanted: Sequence[str],
    header: Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
    size: int | None = None,
) -> Iterator[Table]:
    """Yield a file, a data frame, or a list of mappings, `size` rows at a time.

    The header is the row that has the `wanted` names. That also tells the delimiter, and passes over titles.
    `header` names the columns of a file that has none.
    """
    label = repr(str(source)) if isinstance(source, str | Path) else "The table"
    try:
        readings = _readings(source, encoding)
        names, rows = _below_header(readings, wanted, header, label)
        rows = _checked(rows, names, label)
        chunk = list(islice(rows, size))
        if not chunk:
            raise InputError(f"{label} has no rows below its header.")
        while chunk:
            columns = zip(names, zip(*(cells for _, cells in chunk), strict=True), strict=True)
            yield Table(label, {name: list(cells) for name, cells in columns if name}, [line for line, _ in chunk])
            chunk = list(islice(rows, size))
    except UnicodeError:
        raise InputError(
            f"{label} is not text in {encoding.removesuffix('-sig')}. "
            "Save it as UTF-8, or set data.encoding (cp1252, utf-16)."
        ) from None


def _readings(source: Any, encoding: str) -> list[Numbered]:
    """Return the ways to read a source: one, or one for each delimiter."""
    if not isinstance(source, str | Path):
        return [_records(enumerate(source.to_dict("records") if hasattr(source, "to_dict") else source, start=1))]
    path = existing(source)
    if path.is_dir():
        raise ArgumentError("path", f"{str(path)!r} is a folder. Give a CSV, TSV, JSON Lines, Parquet or xlsx file.")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return [_records(enumerate(_parquet(path), start=1))]
    if suffix in (".jsonl", ".ndjson"):
        return [_records(_json_lines(path, encoding))]
    if suffix in (".xlsx", ".xlsm"):
        return _sheets(path)
    return [_delimited(path, encoding, delimiter) for delimiter in _DELIMITERS]


def _delimited(path: Path, encoding: str, delimiter: str) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with _open_text(path, encoding) as file:
        # A strict reader finds a quote that is never closed, which would swallow the rows after it.
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                yield line, [cell.strip() for cell in cells]
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{str(path)!r}, line {line}: a quote is out of place ({error}). "
                "Quote the cell, and double the quotes inside it."
            ) from None


def _open_text(path: Path, encoding: str) -> Any:
    try:
        return path.open(encoding=encoding)
    except LookupError:
        raise ArgumentError("encoding", f"{encoding!r} is not an encoding.") from None


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with _open_text(path, encoding) as file:
        for line, text in enumerate(file, start=1):
            try:
                if text.strip():
                    yield line, json.loads(text)
            except json.JSONDecodeError as error:
                raise InputError(f"{str(path)!r}, line {line}: not JSON ({error.msg}).") from None


def _parquet(path: Path) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "tables")
    try:
        for batch in parquet.ParquetFile(path).iter_batches(4096):
            yield from batch.to_pylist()
    except (ValueError, OSError) as error:
        raise InputError(f"{str(path)!r} is not a Parquet file, or is damaged: {error}") from None


def _sheets(path: Path) -> list[Numbered]:
    openpyxl = require("openpyxl", "tables")
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:  # zip, XML and openpyxl each have their own
        raise InputError(f"{str(path)!r} is not an xlsx file, or is damaged: {error}") from None
    return [
        enumerate((list(map(_as_text, row)) for row in sheet.iter_rows(values_only=True)), start=1) for sheet in book
    ]


def _records(records: Iterable[tuple[int, Any]]) -> Numbered:
    records = iter(records)
    first = list(islice(records, 1000))  # a record may leave out a missing value
    names = list(dict.fromkeys(name for _, record in first if isinstance(record, Mapping) for name in record))
    yield 0, list(map(_as_text, names))
    for line, record in chain(first, records):
        if not isinstance(record, Mapping):
            raise InputError(f"Row {line} is a {type(record).__name__}, not a mapping of column names to values.")
        # A row of nothing but missing values is still a row.
        yield (
            line,
            [_as_text(record.get(name)) or "?" * all(value is None for value in record.values()) for name in names],
        )


def _as_text(value: Any) -> str:
    if value is None or str(value) in ("<NA>", "NaT"):
        return ""
    if isinstance(value, float):
        text = str(int(value)) if value.is_integer() else str(value)
        return f"{text}0" if text[-4:-3] == "." and "e" not in text else text  # 1.234 could be read as 1234
    return value.isoformat() if isinstance(value, datetime) else str(value).strip()


def _below_header(
    readings: list[Numbered], wanted: Sequence[str], header: Sequence[str] | None, label: str
) -> tuple[list[str], Numbered]:
    sought = set(map(plain, header or wanted))
    candidates, errors = [], []
    for rows in readings:
        top: list[tuple[int, list[str]]] = []
        try:
            top.extend(islice(rows, _HEADER_SEARCH_ROWS))
        except InputError as error:  # perhaps just the wrong delimiter; if not, it is raised in its turn
            rows = _raising(error)
            errors.append(error)
        widths = Counter(len(cells) for _, cells in top)
        for place, (_, cells) in enumerate(top):
            found = len(cells) == len(header) if header else len(sought & set(map(plain, cells)))
            # Of rows with the names, the header is the fullest; of delimiters, the one that gives even rows.
            fullness = sum(map(bool, cells)) if found and not header else 0
            fit = (found, fullness, widths[len(cells)] if found else widths[len(cells)] * (len(cells) > 1))
            candidates.append((fit, -place, cells, top, rows))
    if not candidates:
        raise errors[0] if errors else InputError(f"{label} is empty.")
    fit, place, cells, top, rows = max(candidates, key=lambda candidate: candidate[:2])
    if header and not fit[0]:
        raise ArgumentError("columns", f"gives {len(header)} names, but no row of {label} has as many cells.")
    if not header and not fit[0]:
        hint = suggest(wanted[0], filter(None, cells), list_all=False)
        hint = (
            hint
            or f"Its first row is {', '.join(cells)[:200]}. If it has no header, add one, or train with data.columns."
        )
        raise InputError(f"{label} has no column {wanted[0]!r}. {hint}")
    names = list(header or cells)
    for name in names:
        if name and sum(plain(other) == plain(name) for other in names) > 1:
            raise InputError(f"{label} has two columns named {name!r}. Rename one.")
    return names, chain(top[-place + (not header) :], rows)


def _raising(error: Exception) -> Numbered:
    yield from ()
    raise error


def _checked(rows: Numbered, names: list[str], label: str) -> Numbered:
    width = max(place for place, name in enumerate(names) if name) + 1
    first = plain(names[0])
    for line, cells in rows:
        if not any(cells) or (
            plain(cells[0].lstrip("\ufeff")) == first and cells[1:width] == names[1:width] and width > 1
        ):
            continue  # a blank row, or the header again where files were joined
        if any(cells[len(names) :]) or len(cells) < width:
            raise InputError(
                f"{label}, line {line}: {len(cells)} cells under a header of {width}. "
                "Remove notes, and quote cells that hold the delimiter."
            )
        yield line, (cells + [""] * len(names))[: len(names)]
