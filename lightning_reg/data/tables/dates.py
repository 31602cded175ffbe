"""Reading cells as dates and as times of day."""

import re
from datetime import UTC, datetime
from itertools import islice, takewhile

import numpy as np
import pyarrow as pa

from lightning_reg.core.errors import InputError
from lightning_reg.data.names import words_in
from lightning_reg.data.notes import note
from lightning_reg.data.tables.numbers import mostly
from lightning_reg.data.tables.table import TEXT, Table, decoded, present

_DAYS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d", "%Y-%m-%d"),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%Y.%m.%d", "%d%b%Y", "%A, %B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", ", %H:%M", ", %H:%M:%S")
_DATE_FORMATS = ("iso", *(day + time for day in _DAYS for time in _TIMES))
_HAS_DATE_SHAPE = re.compile(r"(\d{1,4}[-/. ]\w{1,9}[-/. ]|([A-Za-z]{3,9},? ){1,2}\d{1,2}, |\d\d[A-Za-z]{3})\d{1,4}")
_TIME = re.compile(r"(\d{1,3})(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?|(?= ?[ap])) ?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_LAST_SHORT_YEAR = 2039  # so 1/1/40 is in 1940
_SAMPLE = 200

# A spreadsheet counts days from 1899-12-30, and shows that number once a cell has lost its format.
_SERIAL_OF_1970 = 25_569
_SERIAL = "serial"  # as a format
_ANY_YEAR, _RECENT_YEARS = (5_000, 73_000), (32_874, 54_789)  # from 1913 to 2099, and from 1990 to 2049
_DATE_WORDS = {"date", "datum", "fecha", "dob", "birthday", "birthdate", "datetime", "timestamp"}
_EVENT_WORDS = {"day", "time", "when", "at", "on", "since", "start", "end", "due", "created", "updated", "joined"}
_RATE_WORDS = {"per", "to", "by"}
_FEWEST_FOR_A_NOTE = 20
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def holds_dates(table: Table, name: str, date_format: str | None) -> bool:
    column = table.column(name)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    if date_format and mostly(_some(table, name), lambda text: _date(text, date_format) is not None):
        return True
    if pa.types.is_dictionary(column.type):
        return False
    if (values := table.floats(name)) is not None:
        return _holds_serials(values, name)
    return mostly(
        _some(table, name),
        lambda text: _HAS_DATE_SHAPE.match(text) and any(_date(text, form) is not None for form in _DATE_FORMATS),
    )


def _some(table: Table, name: str) -> dict[str, int]:
    return dict(islice(table.sample(name).items(), _SAMPLE))


def _holds_serials(values: np.ndarray, name: str) -> bool:
    """Only its name tells a spreadsheet's days from other numbers."""
    words = set(words_in(name))
    if words & _RATE_WORDS or not _lie_in(values, _ANY_YEAR if words & _DATE_WORDS else _RECENT_YEARS):
        return False
    if words & (_DATE_WORDS | _EVENT_WORDS):
        note(f"The numbers in the column {name!r} are read as a spreadsheet's dates, because of its name.")
        return True
    if len(values) >= _FEWEST_FOR_A_NOTE:
        note(f"The column {name!r} is read as numbers. If they are a spreadsheet's dates, format them as dates.")
    return False


def _lie_in(values: np.ndarray, limits: tuple[int, int]) -> bool:
    return bool(limits[0] <= np.fmin.reduce(values) <= np.fmax.reduce(values) <= limits[1])


def _date(text: str, form: str, is_living_memory: bool = False) -> float | None:
    text = text.removesuffix(" UTC").replace("Sept ", "Sep ")
    form = form.removesuffix(" UTC")
    if ":" not in text:  # spreadsheets leave midnight off
        form = re.split(",? %[HI]:", form)[0]
    try:
        moment = datetime.fromisoformat(text) if form == "iso" else datetime.strptime(text, form)
    except (ValueError, re.error):
        return None
    if is_living_memory and "%y" in form and moment.year > _LAST_SHORT_YEAR:
        moment = moment.replace(year=moment.year - 100)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def as_days(table: Table, name: str, date_format: str | None, exact: bool = True) -> tuple[np.ndarray, str]:
    """Return a column as days since 1970, and its format. `date_format` settles what the column itself does not.

    Without `exact`, years of two digits go up to 2068, as in format 1.
    """
    if (values := table.floats(name)) is not None and (date_format == _SERIAL or _lie_in(values, _ANY_YEAR)):
        return values - _SERIAL_OF_1970, _SERIAL
    may_be_iso = date_format in (None, "iso", _SERIAL) or table.column(name).type != TEXT
    if may_be_iso and (days := _days_by_arrow(table.column(name))) is not None:
        return days, date_format or "iso"
    cells = table.cells(name)
    texts = present(cells.texts)
    readings: dict[str, list[float | None]] = {}
    furthest = 0
    for form in dict.fromkeys([date_format or "iso", *_DATE_FORMATS]):
        read = list(takewhile(lambda day: day is not None, (_date(text, form, exact) for text in texts)))
        furthest = max(furthest, len(read))
        if len(read) == len(texts) and read not in readings.values():
            readings[form] = read
            if form in ("iso", date_format):
                break
    if not readings:
        raise InputError(
            f"{table.where(cells.first_row(texts[furthest]), name)}: {texts[furthest]!r} is not a date like the "
            "others. Mend it, or set data.date_format, or for predict --date-format."
        )
    if len(readings) > 1:
        raise InputError(
            f"{table.where(cells.first_row(texts[0]), name)}: dates like {texts[0]!r} can be read in two ways. "
            f"Set data.date_format, or for predict --date-format, to {' or '.join(map(repr, readings))}."
        )
    form, read = readings.popitem()
    by_text = dict(zip(texts, read, strict=True))
    return cells.spread([by_text.get(text, np.nan) for text in cells.texts], float), form


def _days_by_arrow(column: pa.Array) -> np.ndarray | None:
    """Read typed dates, and text in the plainest ISO form."""
    column = decoded(column)
    if column.type == TEXT or pa.types.is_date(column.type):
        try:
            column[:_SAMPLE].cast(pa.timestamp("us"))
            column = column.cast(pa.timestamp("us"))
        except pa.ArrowInvalid:
            return None
    return _in_days(column) if pa.types.is_timestamp(column.type) else None


def _in_days(column: pa.Array) -> np.ndarray:
    ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    ticks_a_second = _TICKS_A_SECOND[column.type.unit]
    return ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / ticks_a_second / 86_400


def _is_a_typed_time(column: pa.Array) -> bool:
    return pa.types.is_time(column.type) or pa.types.is_duration(column.type)


def holds_times(table: Table, name: str) -> bool:
    column = table.column(name)
    if column.type != TEXT:
        return _is_a_typed_time(column)
    return table.floats(name) is None and mostly(_some(table, name), lambda text: _hours(text) is not None)


def _hours(text: str) -> float | None:
    if not (found := _TIME.fullmatch(text)):
        return None
    hours, half = int(found[1]), (found[4] or "").lower()
    if half:
        hours = hours % 12 + (12 if half == "p" else 0)
    return (hours * 3600 + int(found[2] or 0) * 60 + float(found[3] or 0)) / 86_400 * 24


def as_hours(table: Table, name: str) -> np.ndarray:
    """Return a column as hours since midnight."""
    if _is_a_typed_time(table.column(name)):
        return _in_days(table.column(name)) * 24
    cells = table.cells(name)
    hours = {text: _hours(text) for text in present(cells.texts)}
    if wrong := next((text for text, value in hours.items() if value is None), None):
        raise InputError(
            f"{table.where(cells.first_row(wrong), name)}: {wrong!r} is not a time of day such as 14:30. "
            "Mend it, or for training list the column in data.categorical or data.drop."
        )
    # Beside 1:00:30, the cell 57:29 is in minutes, but 14:30 is not.
    short = next((text for text, value in hours.items() if text.count(":") == 1 and (value or 0) > 24), None)
    if short and any(text.count(":") == 2 for text in hours):
        raise InputError(
            f"{table.where(cells.first_row(short), name)}: {short!r} may be hours or minutes. "
            "Write every duration as H:MM:SS."
        )
    return cells.spread([hours.get(text, np.nan) for text in cells.texts], float)
