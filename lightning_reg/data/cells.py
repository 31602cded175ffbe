"""Reading cells as numbers and dates. Where a column can be read in two ways, nothing is guessed."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import islice, takewhile

import numpy as np

from lightning_reg.core.errors import InputError
from lightning_reg.data.table_files import Table

MISSING = frozenset({"", "?", "na", "n/a", "nan", "null", "#n/a"})
MISSING_NUMBER = MISSING | {"none", "-", "–", "—", ".", "#div/0!", "#value!"}
# A column with at least this share of numbers or dates is one, and its other cells are mistakes.
_MOSTLY = 0.8
_MANY_VALUES = 30

_DECORATION = re.compile(r"[$€£¥₹%\s'’]")
_UNIT = re.compile(r"(?<=\d)\s+[^\W\d][\w/²³]{0,5}$|(?<=\d)\s*(°[CF]?|[kcmµ]?[gm]|m?[ls])$")
_NUMBER = {
    point: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}|\d+)([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_DAYS = (
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%Y/%m/%d",
    "%Y-%m-%d",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d.%m.%y",
)
_NAMED_DAYS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE_FORMATS = ("iso", *(day + time for day in _DAYS + _NAMED_DAYS for time in _TIMES))
_HAS_DATE_SHAPE = re.compile(r"(\d{1,4}[-/. ]\w{1,9}[-/. ]|[A-Za-z]{3,9} \d{1,2}, )\d{1,4}")


def _present(cells: Sequence[str]) -> list[str]:
    return [cell for cell in dict.fromkeys(cells) if cell.casefold() not in MISSING_NUMBER]


def _number(cell: str, point: str) -> float | None:
    text = _DECORATION.sub("", unicodedata.normalize("NFKC", cell)).replace("−", "-")
    text = (
        f"-{text[1:-1]}"
        if text.startswith("(") and text.endswith(")")
        else f"-{text[:-1]}"
        if text.endswith("-")
        else text
    )
    if not _NUMBER[point].fullmatch(text):
        return None
    return float(text.replace("," if point == "." else ".", "").replace(",", ".")) / (100 if "%" in cell else 1)


def _mostly(cells: Sequence[str], test: Callable[[str], bool]) -> bool:
    """Whether most cells pass. One stray word among a few values that repeat often does not change that."""
    sample = list(
        islice((cell for cell in cells[:: max(1, len(cells) // 2000)] if cell.casefold() not in MISSING_NUMBER), 4000)
    )
    sample = sample or _present(cells)
    passes = {cell: test(cell) for cell in set(sample)}
    # Many different values that pass would each be a category of their own, and say nothing.
    needed = _MOSTLY if sum(passes.values()) <= _MANY_VALUES else 1 - _MOSTLY
    return bool(sample) and sum(map(passes.__getitem__, sample)) >= needed * len(sample)


def holds_numbers(cells: Sequence[str]) -> bool:
    return _mostly(cells, lambda cell: any(_number(_UNIT.sub("", cell), point) is not None for point in ".,"))


def holds_dates(cells: Sequence[str]) -> bool:
    return _mostly(
        cells[:200],
        lambda cell: bool(_HAS_DATE_SHAPE.match(cell)) and any(_date(cell, f) is not None for f in _DATE_FORMATS),
    )


def decimal_point(table: Table) -> str | None:
    """Return the decimal separator, if some number in the table can be read with only one."""
    for cells in table.columns.values():
        fitting = [[p for p in ".," if _number(cell, p) is not None] for cell in _present(cells[:2000])]
        if all(fitting) and len(sure := {points[0] for points in fitting if len(points) == 1}) == 1:
            return sure.pop()
    return None


def unit_of(cells: Sequence[str]) -> str:
    first = next((cell for cell in cells if cell.casefold() not in MISSING_NUMBER), "")
    return "%" if "%" in first else found[0].strip() if (found := _UNIT.search(first)) else ""


def as_numbers(table: Table, column: str, decimal: str | None) -> np.ndarray:
    """Return a column as floats, with NaN for missing values. `decimal` settles what the table itself does not."""
    cells = table.column(column)
    present = _present(cells)
    # A unit is dropped where every cell has the same one. With several, the odd cell is reported.
    unit = unit_of(present).replace("%", "")
    bare = [cell.removesuffix(unit) if cell.endswith(unit) else "" for cell in present]
    readings = {".": [_number(cell, ".") for cell in bare]}
    if any("," in cell or "." in cell for cell in present):
        readings[","] = [_number(cell, ",") for cell in bare]
    complete = {point: values for point, values in readings.items() if None not in values}
    if not complete:
        cell = present[min(readings.values(), key=lambda values: values.count(None)).index(None)]
        raise InputError(
            f"{table.where(cells.index(cell), column)}: {cell!r} is not a number like the others. "
            "Mend it, or for training list a feature in data.categorical or data.drop."
        )
    point = next(iter(complete))
    if len(complete) == 2 and complete["."] != complete[","]:
        unclear = next((cell for cell in present if "," in cell), None)
        point = decimal_point(table) or decimal or ("" if unclear else ".")
        if not point and unclear:
            raise InputError(
                f"{table.where(cells.index(unclear), column)}: the comma in {unclear!r} may mark thousands or "
                "decimals. Set data.decimal to '.' or ','."
            )
    return _spread_over(cells, present, complete[point])


def _date(cell: str, form: str) -> float | None:
    try:
        moment = datetime.fromisoformat(cell) if form == "iso" else datetime.strptime(cell, form)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def as_days(table: Table, column: str, date_format: str | None) -> tuple[np.ndarray, str]:
    """Return a column as days since 1970, and its format. `date_format` settles what the column itself does not."""
    cells = table.column(column)
    present = _present(cells)
    readings: dict[str, list[float | None]] = {}
    furthest = 0
    for form in dict.fromkeys([date_format or "iso", *_DATE_FORMATS]):
        days = list(takewhile(lambda day: day is not None, (_date(cell, form) for cell in present)))
        furthest = max(furthest, len(days))
        if len(days) == len(present) and days not in readings.values():
            readings[form] = days
            if form in ("iso", date_format):
                break
    if not readings:
        cell = present[furthest]
        raise InputError(
            f"{table.where(cells.index(cell), column)}: {cell!r} is not a date like those above it. "
            "Mend it, or set data.date_format."
        )
    if len(readings) > 1:
        choices = " or ".join(map(repr, readings))
        raise InputError(
            f"{table.where(cells.index(present[0]), column)}: dates like {present[0]!r} can be read in two ways. "
            f"Set data.date_format to {choices}."
        )
    form, days = readings.popitem()
    return _spread_over(cells, present, days), form


def _spread_over(cells: Sequence[str], distinct: Sequence[str], values: Sequence[float | None]) -> np.ndarray:
    by_cell = dict(zip(distinct, values, strict=True))
    return np.array([by_cell.get(cell, np.nan) for cell in cells], np.float64)
