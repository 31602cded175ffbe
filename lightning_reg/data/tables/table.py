"""A table in memory: Arrow columns, and where in its file each row stands."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_reg.core.errors import InputError, suggest

TEXT = pa.large_string()
MISSING = frozenset({"", "?", "na", "n/a", "nan", "null", "#n/a"})
MISSING_NUMBER = MISSING | {"none", "-", "–", "—", ".", "#div/0!", "#value!"}
_USUAL_GAPS = pa.array(sorted({form for gap in MISSING_NUMBER for form in (gap, gap.upper(), gap.title())}), TEXT)
_CELLS_TRIED_FIRST = 64  # Arrow is slow to fail on many cells


@dataclass
class Table:
    """Text cells are stripped, and null where they are empty. Typed columns have the type of their source."""

    name: str
    columns: dict[str, pa.Array]
    lines: np.ndarray
    sheets: np.ndarray | None = None  # of each row
    _floats: dict[str, np.ndarray | None] = field(default_factory=dict, init=False)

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
        return Cells.of(self.column(name))

    def floats(self, name: str) -> np.ndarray | None:
        """Return a column that holds nothing but plain numbers and gaps, or else None."""
        if name not in self._floats:
            self._floats[name] = as_floats(self.column(name))
        return self._floats[name]

    def where(self, row: int, column: str) -> str:
        sheet = "" if self.sheets is None else f", sheet {self.sheets[row]!r}"
        return f"{self.name}{sheet}, line {self.lines[row]}, column {column!r}"

    def take(self, rows: np.ndarray) -> "Table":
        places = pa.array(rows)
        columns = {name: column.take(places) for name, column in self.columns.items()}
        sheets = None if self.sheets is None else self.sheets[rows]
        return replace(self, columns=columns, lines=self.lines[rows], sheets=sheets)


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
        numbers: dict[str, int] = {}
        places = [part.spread([numbers.setdefault(text, len(numbers)) for text in part.texts]) for part in parts]
        return cls(list(numbers), np.concatenate(places))

    def spread(self, values: Sequence[Any], dtype: Any = None) -> np.ndarray:
        """Given a value for each text, return one for each row."""
        return np.asarray(values, dtype)[self.places]

    def by_row(self) -> list[str]:
        return self.spread(self.texts, object).tolist()

    def counts(self, rows: Any = slice(None)) -> dict[str, int]:
        counts = np.bincount(self.places[rows], minlength=len(self.texts)).tolist()
        return {text: count for text, count in zip(self.texts, counts, strict=True) if count}

    def first_row(self, text: str) -> int:
        return int(np.argmax(self.places == self.texts.index(text)))


def plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else str(value)
    if value is None or str(value) in ("<NA>", "NaT"):
        return ""
    return value.isoformat() if isinstance(value, datetime) else str(value)


def stripped(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts.cast(TEXT))
    is_empty = pc.equal(pc.binary_length(texts), 0)
    return pc.if_else(is_empty, None, texts) if is_empty.true_count else texts


def decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_numeric(column: pa.Array) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)


def as_floats(column: pa.Array) -> np.ndarray | None:
    """Return a column with NaN for its gaps, if Arrow takes all its other cells for numbers."""
    column = decoded(column)
    if is_numeric(column):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if column.type != TEXT:
        return None
    is_gap = pc.is_in(column, _USUAL_GAPS)
    column = pc.if_else(is_gap, None, column) if is_gap.true_count else column
    try:
        column[:_CELLS_TRIED_FIRST].cast(pa.float64())
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
