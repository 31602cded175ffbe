"""Reading cells as numbers. Where a column can be read in two ways, nothing is guessed."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_reg.core.errors import InputError
from lightning_reg.data.notes import note
from lightning_reg.data.tables.table import TEXT, Cells, Table, as_bytes, contains, is_numeric, present

# A column with at least this share of numbers or dates is one, and its other cells are mistakes.
_MOSTLY = 0.8
_MANY_VALUES = 30
_FEWEST_CODES = 3
_SAMPLE = 2000
_CELLS_AS_EVIDENCE = 100

_CURRENCY = re.compile(r"\s*([A-Z]{0,2}[$]|[€£¥₹¢₩₽₺₪₫฿₴₦]|^(?:USD|EUR|GBP|CHF|JPY))\s*")
_UNIT = re.compile(r"(?<=\d)\s+[^\W\d][\w/²³]{0,5}$|(?<=\d)\s*(°[CF]?|[kcmµ]?[gm]|m?[ls])$")
_NUMBER = {
    point: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group}'’ ]\d{{2,3}})*[{group}'’ ]\d{{3}}|\d+)([{point}]\d*)?|[{point}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_TO_PLAIN = {".": str.maketrans("", "", ",'’ "), ",": str.maketrans(",", ".", ".'’ ")}
_FITS_BOTH = r"^-?(\d+|[1-9]\d{0,2}[.,]\d{3})$"
_DROPPED_IN_FORMAT_1 = re.compile(r"[$€£¥₹\s'’]")
_CODE = re.compile(r"(?=.*\d)(?=.*[A-HJ-NP-Z])|\d+[-/]\d")  # a lone O or I is a mistyped digit


class _Amount(NamedTuple):
    values: dict[str, float]  # by each decimal separator that it can be read with
    unit: str
    currency: str


@dataclass
class Numbers:
    values: np.ndarray  # NaN for gaps
    unit: str = ""
    currency: str = ""


def _amount(cell: str, exact: bool = True) -> _Amount:
    found = _UNIT.search(cell)
    text, unit = (cell[: found.start()], found[0].strip()) if found else (cell, "")
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if not exact:
        text = _DROPPED_IN_FORMAT_1.sub("", text)
    if "%" in text:
        text, unit = text.replace("%", "").strip(), "%"
    currency = "".join(_CURRENCY.findall(text))
    text = _CURRENCY.sub("", text) if currency else text
    if currency and text == "-":  # how accounts write zero
        text = "0"
    elif text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1].strip()}"
    elif text.endswith("-"):
        text = f"-{text[:-1].strip()}"
    elif text.startswith(("- ", "+ ")):
        text = text.replace(" ", "", 1)
    whole = 100 if unit == "%" else 1
    values = {p: float(text.translate(_TO_PLAIN[p])) / whole for p, number in _NUMBER.items() if number.fullmatch(text)}
    return _Amount(values, unit, currency)


def singular(unit: str) -> str:
    return unit.removesuffix("s") if len(unit) > 3 else unit


def mostly(counts: dict[str, int], test: Callable[[str], object]) -> bool:
    """Whether most cells pass. One stray word among a few values that repeat often does not change that."""
    passing = [count for text, count in counts.items() if test(text)]
    # Many different values that pass would each be a category of their own, and say nothing.
    needed = _MOSTLY if len(passing) <= _MANY_VALUES else 1 - _MOSTLY
    return bool(passing) and sum(passing) >= needed * sum(counts.values())


def holds_numbers(table: Table, name: str) -> bool:
    column = table.column(name)
    if column.type != TEXT:
        return is_numeric(column)
    if (values := table.any_floats(name)) is not None:
        is_whole = not contains(column, ".") and not contains(column, ",")
        return not np.isnan(values).all() and not (is_whole and _are_codes(name, column, only_digits=True))
    sample = table.sample(name)
    amounts = {text: _amount(text) for text in sample}
    if not mostly(sample, lambda text: amounts[text].values):
        return False
    if len(sample) <= _MANY_VALUES and _odd_one(amounts):
        return False  # as categories, "$10" and "€10" stay different
    return not _are_codes(name, column, only_digits=False)


def _are_codes(name: str, column: pa.Array, only_digits: bool) -> bool:
    """Whether cells such as "007" or "A/5 21171" show the whole numbers among them to be codes too."""
    characters, bounds = as_bytes(column)
    if only_digits and not ((characters.take(bounds[:-1], mode="clip") == ord("0")) & (np.diff(bounds) > 1)).any():
        return False
    is_digits = pc.ascii_is_decimal(column)
    padded = column.filter(pc.and_(is_digits, pc.starts_with(column, "0")))
    signs = Cells.of(padded.filter(pc.greater(pc.binary_length(padded), 1))).counts()
    # An odd cell or two are slips, unless all cells are padded to one width.
    needed = 1 if signs and len(pc.unique(pc.binary_length(column).drop_null())) == 1 else _FEWEST_CODES
    if not only_digits and is_digits.true_count:
        others = Cells.of(column.filter(pc.invert(is_digits))[:_SAMPLE]).counts()
        others = {text: others[text] for text in present(others)}
        codes = {text: count for text, count in others.items() if _CODE.match(text) and not _amount(text).values}
        signs |= codes if len(codes) > len(others) / 2 else {}
    if sum(signs.values()) < needed:
        return False
    if len(pc.unique(column)) > _MANY_VALUES:
        note(f"The column {name!r} is read as codes and not as numbers, as it has cells such as {next(iter(signs))!r}.")
    return True


def _odd_one(amounts: dict[str, _Amount]) -> tuple[str, str] | None:
    """Return two cells in different units or currencies. Zero is the same in all, and a currency may be left off."""
    units = {
        singular(a.unit): text
        for text, a in reversed(amounts.items())
        if a.values and (a.unit or any(a.values.values()))
    }
    currencies = {a.currency: text for text, a in reversed(amounts.items()) if a.values and a.currency}
    for examples in (units, currencies):
        if len(examples) > 1:
            first, second, *_ = (text for text in amounts if text in examples.values())
            return first, second
    return None


def decimal_point(table: Table) -> str | None:
    """Return the decimal separator, if some number in the table can be read with only one."""
    for column in (column[:_SAMPLE] for column in table.columns.values() if column.type == TEXT):
        if not contains(column, ".") and not contains(column, ","):
            continue
        telling = column.filter(pc.invert(pc.match_substring_regex(column, _FITS_BOTH)))
        points: set[str] = set()
        for text in present(pc.unique(telling)[:_CELLS_AS_EVIDENCE].to_pylist()):
            fitting = _amount(text).values
            points |= set(fitting) if len(fitting) == 1 else set()
            if not fitting or len(points) > 1:
                break
        else:
            if points:
                return points.pop()
    return None


def _may_have_thousands_dots(table: Table, name: str) -> bool:
    """Files with semicolons mostly have decimal commas, and 907 beside 1.005 hardly means one and a bit."""
    if table.column(name).type != TEXT or not contains(table.column(name), "."):
        return False
    values = table.floats(name)
    if values is None:
        return table.delimiter == ";"
    has_hundreds = ((values == np.floor(values)) & (values >= 100) & (values < 1000)).any()
    return bool((values > np.floor(values)).any() and (table.delimiter == ";" or has_hundreds))


def as_numbers(table: Table, name: str, decimal: str | None, exact: bool = True, doubts_dots: bool = False) -> Numbers:
    """Read a column. `decimal` settles the cells that can be read with either separator.

    Where it is None, a comma is refused, and a dot if the table or `doubts_dots` gives cause.
    Without `exact`, signs and apostrophes are dropped unseen, as the models of format 1 learnt their columns.
    """
    values = table.floats(name, decimal or ".")
    doubts_dots = exact and not decimal and (doubts_dots or _may_have_thousands_dots(table, name))
    if values is not None and not doubts_dots and not np.isinf(values).any():
        return Numbers(values)

    cells = table.cells(name)
    amounts = {text: _amount(text, exact) for text in present(cells.texts)}

    def refusal(text: str, problem: str) -> InputError:
        return InputError(f"{table.where(cells.first_row(text), name)}: {problem}")

    mend = "Mend it, or for training list a feature in data.categorical or data.drop."
    failing = {point: [text for text, amount in amounts.items() if point not in amount.values] for point in ".,"}
    points = [point for point, texts in failing.items() if not texts]
    if not points:
        text = min(failing.values(), key=len)[0]
        raise refusal(text, f"{text!r} is not a number like the others. {mend}")
    if odd := _odd_one(amounts if exact else {t: a for t, a in amounts.items() if a.unit not in ("", "%")}):
        raise refusal(odd[1], f"{odd[1]!r} is not in the unit of {odd[0]!r}. {mend}")
    point = decimal if decimal in points else points[0]
    unclear = (text for text in amounts if "," in text or (doubts_dots and "." in text))
    if len(points) > 1 and not decimal and (text := next(unclear, "")):
        raise refusal(
            text,
            f"the {'comma' if ',' in text else 'dot'} in {text!r} may mark thousands or decimals. "
            "Set data.decimal, or for predict --decimal, to '.' or ','.",
        )
    values = cells.spread([amounts[text].values[point] if text in amounts else np.nan for text in cells.texts], float)
    if np.isinf(values).any():
        text = cells.texts[cells.places[np.isinf(values).argmax()]]
        raise refusal(text, f"{text!r} is too large for a number. {mend}")
    units = [amount.unit for amount in amounts.values() if amount.unit or not exact]
    return Numbers(values, next(iter(units), ""), max((amount.currency for amount in amounts.values()), default=""))
