"""Sources whose cells have types: Parquet, JSON, data frames and lists of mappings."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_reg.core.errors import InputError, first_line
from lightning_reg.data.names import is_named_like_an_id
from lightning_reg.data.notes import note
from lightning_reg.data.paths import open_text
from lightning_reg.data.tables.header import UNNAMED, require_different
from lightning_reg.data.tables.table import MISSING_NUMBER, TEXT, Table, as_text, decoded, stripped

_PLAIN_NUMBER = r"^\d+(\.\d+)?$"
_CELLS_TRIED_FIRST, _FEW_VALUES = 100, 30

Numbered = Iterable[tuple[int, Any]]


def from_values(values: Sequence[Any]) -> pa.Array:
    """Return Python values as numbers if they all are, gaps aside, and else as text."""
    kinds = {type(value) for value in values if not _is_gap(value)}
    if kinds and all(issubclass(kind, int | float | np.number) and kind is not bool for kind in kinds):
        try:
            return pa.array([None if _is_gap(value) else value for value in values], from_pandas=True)
        except (OverflowError, pa.ArrowException):
            pass  # too many digits for a number type
    texts = ["" if isinstance(value, float) and math.isnan(value) else as_text(value) for value in values]
    return stripped(pa.array(texts, TEXT))


def _is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().casefold() in MISSING_NUMBER)


def read_parquet(path: Path, size: int | None) -> Iterator[Table]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            line, categorical = 1, _categorical_columns(file.metadata.metadata or {})
            for rows in file.iter_batches(size) if size else [file.read()]:
                columns = [
                    _from_arrow(column, is_categorical=name in categorical)
                    for name, column in zip(rows.column_names, rows.columns, strict=True)
                ]
                yield _table(repr(str(path)), rows.column_names, columns, np.arange(line, line + len(rows)))
                line += len(rows)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{str(path)!r} is not a Parquet file, or is damaged: {first_line(error)}") from None


def _categorical_columns(metadata: Mapping[bytes, bytes]) -> set[str]:
    """Categories of numbers are read back as plain numbers. Only the schema that their writer stored tells."""
    if b"ARROW:schema" not in metadata:
        return set()
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
    return {field.name for field in schema if pa.types.is_dictionary(field.type)}


def _from_series(series: Any) -> pa.Array:
    if series.dtype != object:  # Arrow would refuse, or convert, objects of several types
        with suppress(pa.ArrowException):
            return _from_arrow(pa.array(series))
    return _from_objects(series.tolist())


def read_frame(frame: Any, label: str) -> Table:
    """Read a pandas or polars frame, or any other that Arrow can take."""
    if not hasattr(frame, "iloc"):
        rows = pa.table(frame)
        names, columns = rows.column_names, list(map(_from_arrow, rows.columns))
    else:
        pairs = list(frame.items())
        for level, name in enumerate(frame.index.names):
            if name in frame.columns or (name is None and frame.index.dtype.kind in "iu"):
                continue
            if is_named_like_an_id(str(name)):
                pairs.insert(0, (name, frame.index.get_level_values(level)))
            else:
                note("The frame's index is left out. `reset_index()` makes it a column.")
        names = [as_text(name) for name, _ in pairs]
        columns = [_from_series(series) for _, series in pairs]
    return _table(label, names, columns, np.arange(1, len(frame) + 1))


def read_json(path: Path, encoding: str, size: int | None) -> Iterator[Table]:
    """Read an array of objects, or an object on each line."""
    label = repr(str(path))
    with open_text(path, encoding) as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        number, first = next(lines, (1, "[]"))
        is_a_record = first.lstrip().startswith("{") and first.rstrip().endswith("}")
        texts = chain([(number, first if is_a_record else first + file.read())], lines)
        records = (_parsed(text, number, label) for number, text in texts)
        yield from read_records(_unwrapped(records, label), label, size)


def _parsed(text: str, line: int, label: str) -> tuple[int, Any]:
    try:
        return line, json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(f"{label}, line {line + error.lineno - 1}: not JSON ({error.msg}).") from None
    except RecursionError:
        raise InputError(f"{label}, line {line}: the JSON is nested too deeply.") from None


def _unwrapped(records: Iterator[tuple[int, Any]], label: str) -> Numbered:
    """A lone value may hold all the rows: as an array, or as the one array of objects in an object."""
    first = list(islice(records, 2))
    whole = first[0][1]
    if len(first) == 1 and isinstance(whole, dict):
        arrays = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(arrays) == 1:
            whole = arrays[0]
        elif any(isinstance(value, list | dict) for value in whole.values()):
            raise InputError(f"{label} should hold an array of objects, one a row, as pandas' orient='records' writes.")
    if len(first) == 1 and isinstance(whole, list):
        yield from enumerate(whole, start=1)
    else:
        yield from first
        yield from records


def read_records(records: Numbered, label: str, size: int | None) -> Iterator[Table]:
    records = iter(records)
    keys: dict[Any, None] = {}  # a record may leave out a missing value
    while chunk := list(islice(records, size)):
        for line, record in chunk:
            if not isinstance(record, Mapping):
                raise InputError(f"Row {line} is a {type(record).__name__}, not a mapping of column names to values.")
            keys.update(dict.fromkeys(record))
        values = [[record.get(key) for _, record in chunk] for key in keys]
        # With nothing but text, as from `csv.DictReader`, the source says nothing about types.
        has_types = any(not isinstance(value, str | None) for column in values for value in column)
        columns = list(map(_from_objects if has_types else from_values, values))
        yield _table(label, list(map(as_text, keys)), columns, np.array([line for line, _ in chunk]))


def _from_objects(values: list[Any]) -> pa.Array:
    column = from_values(values)
    has_numbers = any(isinstance(value, int | float) and value == value for value in values)
    return column if has_numbers else _from_arrow(column)


def _from_arrow(column: pa.Array | pa.ChunkedArray, is_categorical: bool = False) -> pa.Array:
    """Categories, and digits that were stored as text, become dictionaries: they are never read as numbers."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.dictionary_encode() if is_categorical else column
    kind = column.type
    if pa.types.is_dictionary(kind):
        values = column.dictionary
        return decoded(_from_arrow(values)).take(column.indices).dictionary_encode()
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        column = stripped(column)
        return column.dictionary_encode() if _holds_codes(column) else column
    if pa.types.is_float16(kind):
        return column.cast(pa.float32())
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column.cast(TEXT) if pa.types.is_null(kind) else column
    return from_values(column.to_pylist())


def _holds_codes(texts: pa.Array) -> bool:
    """Digits, or a few values such as "1.1" and "1.10". Many decimals are numbers that a blank has made text."""
    texts = texts.drop_null()
    if not len(texts) or pc.match_substring_regex(texts[:_CELLS_TRIED_FIRST], _PLAIN_NUMBER).false_count:
        return False
    if not pc.ascii_is_decimal(texts).false_count:
        return True
    different = pc.unique(texts)
    is_repeated = len(different) <= min(_FEW_VALUES, len(texts) / 2)
    return is_repeated and not pc.match_substring_regex(different, _PLAIN_NUMBER).false_count


def _table(label: str, names: Sequence[str], columns: list[pa.Array], lines: np.ndarray) -> Table:
    names = [name.strip() or UNNAMED.format(place) for place, name in enumerate(names)]
    require_different(names, label)
    return Table(label, dict(zip(names, columns, strict=True)), lines)
