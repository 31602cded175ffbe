"""A table in memory: Arrow columns, and where in its file each row stands."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_reg.core.errors import InputError, suggest

TEXT = pa.large_string()
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv", "#wert!")
MISSING = frozenset({"", "?", "na", "n/a", "nan", "null", "#n/a"})
MISSING_NUMBER = MISSING | {"none", "-", "–", "—", ".", "\\n", "<na>", "nat", *_SPREADSHEET_ERRORS}
_USUAL_GAPS = {form for gap in MISSING_NUMBER for form in (gap, gap.upper(), gap.title())}
_GAPS_FOR_ARROW = pa.array(sorted(_USUAL_GAPS), TEXT)
_CELLS_TRIED_FIRST = 16  # Arrow is slow to fail on many cells
_SAMPLE = 2000
_PLAIN_NUMBER = {point: re.compile(rf"[-+]?\d*[{point}]?\d*([eE][-+]?\d+)?") for point in ".,"}
_COMMA_FOR_POINT = bytes.maketrans(b".,", b",.")


@dataclass
class Table:
    """Text cells are stripped, and null where they are empty. Typed columns have the type of their source."""

    name: str
    columns: dict[str, pa.Array]
    lines: np.ndarray
    sheets: np.ndarray | None = None  # of each row
    delimiter: str = ""  # of a text file
    _floats: dict[tuple[str, str], np.ndarray | None] = field(default_factory=dict, init=False)
    _cells: dict[str, "Cells"] = field(default_factory=dict, init=False)
    _samples: dict[str, dict[str, int]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self.columns or plain(name) in self._spellings

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {plain(name): name for name in self.columns}

    def spelling(self, name: str) -> str:
        """Return a column's name as the table writes it, whatever the letter case and spacing of `name`."""
        if name not in self:
            hint = f"Several are written [{name}]." if "," in name else suggest(name, self.columns)
            raise InputError(f"{self.name} has no column {name!r}. {hint}")
        return name if name in self.columns else self._spellings[plain(name)]

    def column(self, name: str) -> pa.Array:
        return self.columns[self.spelling(name)]

    def cells(self, name: str) -> "Cells":
        if name not in self._cells:
            self._cells[name] = Cells.of(self.column(name))
        return self._cells[name]

    def sample(self, name: str) -> dict[str, int]:
        """Count the texts in an even sample of a column, but for its gaps."""
        if name not in self._samples:
            column, counts = self.column(name), {}
            if len(self) > _SAMPLE:
                counts = Cells.of(column.take(np.arange(0, len(self), len(self) // _SAMPLE))).counts()
            if sum(counts[text] for text in present(counts)) < _SAMPLE / 10:
                counts = self.cells(name).counts()
            self._samples[name] = {text: counts[text] for text in present(counts)}
        return self._samples[name]

    def floats(self, name: str, point: str = ".") -> np.ndarray | None:
        """Return a column that holds nothing but plain numbers and gaps, or else None."""
        if (name, point) not in self._floats:
            self._floats[name, point] = _as_floats(self.column(name), point)
        return self._floats[name, point]

    def any_floats(self, name: str) -> np.ndarray | None:
        """The same with either decimal separator, which is good enough to tell that they are numbers."""
        values = self.floats(name)
        return self.floats(name, ",") if values is None else values

    def where(self, row: int, column: str) -> str:
        sheet = "" if self.sheets is None else f", sheet {self.sheets[row]!r}"
        return f"{self.name}{sheet}, line {self.lines[row]}, column {column!r}"

    def take(self, rows: np.ndarray) -> "Table":
        places = pa.array(rows)
        columns = {name: column.take(places) for name, column in self.columns.items()}
        sheets = None if self.sheets is None else self.sheets[rows]
        taken = Table(self.name, columns, self.lines[rows], sheets, self.delimiter)
        taken._floats = {key: values[rows] for key, values in self._floats.items() if values is not None}
        return taken

    @classmethod
    def joined(cls, parts: Sequence["Table"]) -> "Table":
        """Put tables below each other. A column that one of them lacks is empty there."""
        if len(parts) == 1:
            return parts[0]
        spellings = {plain(name): name for part in reversed(parts) for name in part.columns}
        names = dict.fromkeys(spellings[plain(name)] for part in parts for name in part.columns)
        sheets = [part.sheets for part in parts if part.sheets is not None]
        table = cls(
            parts[0].name,
            {name: _joined_column(parts, name) for name in names},
            np.concatenate([part.lines for part in parts]),
            np.concatenate(sheets) if sheets else None,
            parts[0].delimiter,
        )
        for key in parts[0]._floats:
            pieces = [values for part in parts if (values := part._floats.get(key)) is not None]
            if len(pieces) == len(parts):
                table._floats[key] = np.concatenate(pieces)
        return table


def _joined_column(parts: Sequence[Table], name: str) -> pa.Array:
    pieces = [part.column(name) if name in part else pa.nulls(len(part), TEXT) for part in parts]
    if len({piece.type for piece in pieces}) > 1:
        pieces = [stripped(pa.array(Cells.of(piece).by_row(), TEXT)) for piece in pieces]
    return pa.concat_arrays(pieces)


@dataclass
class Cells:
    """A column as its different texts, in order of appearance, and each row's place among them. A gap is ""."""

    texts: list[str]
    places: np.ndarray

    @classmethod
    def of(cls, column: pa.Array) -> "Cells":
        encoded = decoded(column).dictionary_encode(null_encoding="encode")
        return cls(list(map(as_text, encoded.dictionary.to_pylist())), encoded.indices.to_numpy())

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        if len(parts) == 1:
            return parts[0]
        numbers: dict[str, int] = {}
        places = [part.spread([numbers.setdefault(text, len(numbers)) for text in part.texts]) for part in parts]
        return cls(list(numbers), np.concatenate(places))

    def spread(self, values: Sequence[Any], dtype: Any = None) -> np.ndarray:
        """Given a value for each text, return one for each row."""
        return np.asarray(values, dtype).take(self.places)

    def by_row(self) -> list[str]:
        return self.spread(self.texts, object).tolist()

    def counts(self, rows: Any = slice(None)) -> dict[str, int]:
        counts = np.bincount(self.places[rows], minlength=len(self.texts)).tolist()
        return {text: count for text, count in zip(self.texts, counts, strict=True) if count}

    def first_row(self, text: str) -> int:
        return int(np.argmax(self.places == self.texts.index(text)))


def plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def present(texts: Iterable[str]) -> list[str]:
    return [text for text in texts if text.casefold() not in MISSING_NUMBER]


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else str(value)
    if value is None or str(value) in ("<NA>", "NaT"):
        return ""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:02g}"
    return value.isoformat() if isinstance(value, datetime) else str(value)


def as_bytes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of all cells, and where each cell begins and the last one ends, without a copy.

    A look at these takes a fraction of the time of a call to Arrow, which counts with thousands of columns.
    """
    _, offsets, characters = texts.buffers()
    bounds = np.frombuffer(offsets or bytes(8), np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(characters or b"", np.int8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def contains(texts: pa.Array, character: str) -> bool:
    return bool((as_bytes(texts)[0] == ord(character)).any())


def stripped(texts: pa.Array) -> pa.Array:
    texts = texts if texts.type == TEXT else texts.cast(TEXT)
    # As signed bytes, spaces and all that is not ASCII are at most 32. Columns of numbers have neither.
    if as_bytes(texts)[0].min(initial=127) <= ord(" "):
        texts = pc.utf8_trim_whitespace(texts)
    is_empty = np.diff(as_bytes(texts)[1]) == 0
    return pc.if_else(is_empty, None, texts) if is_empty.any() else texts


def decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_numeric(column: pa.Array) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)


def _as_floats(column: pa.Array, point: str) -> np.ndarray | None:
    """Return a column with NaN for its gaps, if Arrow takes all its other cells for numbers."""
    column = decoded(column)
    if is_numeric(column):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if column.type != TEXT:
        return None
    first = column[:_CELLS_TRIED_FIRST].to_pylist()
    if not all(text is None or text in _USUAL_GAPS or _PLAIN_NUMBER[point].fullmatch(text) for text in first):
        return None
    values = _cast(column, point) if _USUAL_GAPS.isdisjoint(first) else None
    return _cast(_without_gaps(column), point) if values is None else values


def _without_gaps(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(texts, _GAPS_FOR_ARROW), None, texts)


def _cast(texts: pa.Array, point: str) -> np.ndarray | None:
    if point == ",":
        *layout, characters = pa.concat_arrays([texts]).buffers()  # of this slice alone
        swapped = pa.py_buffer(bytes(characters or b"").translate(_COMMA_FOR_POINT))
        texts = pa.Array.from_buffers(TEXT, len(texts), [*layout, swapped])
    try:
        return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
