"""Columns as a model sees them: standardised numbers, flags for missing ones, then one-hot categories.

One-hot rows can be mixed, which mixes the categories' embeddings. Their codes never could.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.data.encoder import Encoder, Names
from lightning_reg.data.notes import listed, note
from lightning_reg.data.paths import Opening
from lightning_reg.data.tables.dates import as_days, as_hours
from lightning_reg.data.tables.header import Sought
from lightning_reg.data.tables.identifiers import identifiers_in
from lightning_reg.data.tables.numbers import Numbers, as_numbers, decimal_point, singular
from lightning_reg.data.tables.sources import read_parts
from lightning_reg.data.tables.spellings import meant_spellings
from lightning_reg.data.tables.table import MISSING, Cells, Table, plain

MOST_CATEGORIES = 256  # in a column; rarer ones, like unseen ones, give all zeros
_DATE_PARTS = ("day", "weekday", "sine of the season", "cosine of the season", "hour")
_TIME_PARTS = ("hour", "sine of the time", "cosine of the time")
_CLASHING: dict[str | None, str] = {".": ";", ",": ","}  # delimiters that are unusual with a decimal separator
_ROWS_A_BIN = 100  # so that its weights can be learnt
_FURTHEST = 1e4  # standard deviations


def _category(cell: str) -> str:
    return "" if cell.casefold() in MISSING else plain(cell).removesuffix(".0").rstrip(".")


def _as_spelt(cell: str) -> str:
    return cell if _category(cell) else ""


def _bin_edges(values: np.ndarray) -> list[float]:
    """Return every value of a column that repeats a few, such as prices, and quantiles of any other."""
    values = np.sort(values)
    is_new = np.append(True, values[1:] != values[:-1])
    if is_new.sum() <= min(MOST_CATEGORIES, len(values) // _ROWS_A_BIN):
        return values[is_new].tolist()
    shares = np.linspace(0, 1, 1 + min(max(len(values) // _ROWS_A_BIN, 2), 16))
    return sorted(set(values[np.rint(shares * (len(values) - 1)).astype(int)].tolist()))


@dataclass
class TabularEncoder(Encoder):
    kind = "tabular"

    numbers: list[str]
    dates: dict[str, str | None]  # with their formats
    categories: dict[str, list[str]]
    decimal: str | None = None
    header: list[str] | None = None
    units: dict[str, str] = field(default_factory=dict)  # of the numbers
    # For each continuous value.
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    bin_edges: list[list[float]] = field(default_factory=list)
    flagged: list[int] = field(default_factory=list)
    # Format 1 has none of these.
    exact: bool = False  # see `as_numbers` and `as_days`
    delimiter: str = ""
    times: list[str] = field(default_factory=list)
    currencies: dict[str, str] = field(default_factory=dict)  # of the numbers
    cased: list[str] = field(default_factory=list)  # the columns in whose categories letter case counts
    identifiers: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.dates, *self.times, *self.categories]

    @property
    def continuous_names(self) -> list[str]:
        dates = (f"{name}: {part}" for name in self.dates for part in _DATE_PARTS)
        return [*self.numbers, *dates, *(f"{name}: {part}" for name in self.times for part in _TIME_PARTS)]

    @property
    def feature_names(self) -> list[str]:
        names = self.continuous_names
        one_hot = [f"{name} = {value or 'missing'}" for name, values in self.categories.items() for value in values]
        return [*names, *(f"{names[place]} is missing" for place in self.flagged), *one_hot]

    @cached_property
    def scales(self) -> np.ndarray:
        """1/std, and 0 for a column that was constant: the model has learnt nothing about it."""
        return np.array([1 / std if std else 0.0 for std in self.std])

    def measures(self, table: Table, opening: Opening) -> dict[str, np.ndarray]:
        """Return the numbers, the dates in days and the times in hours, with NaN for missing ones."""
        # Training's separator says nothing about a file that is written in the other manner.
        is_foreign = self.exact and table.delimiter != self.delimiter and table.delimiter == _CLASHING.get(self.decimal)
        decimal = opening.decimal or decimal_point(table) or (None if is_foreign else self.decimal)
        found = {}
        for name in self.numbers:
            numbers = as_numbers(table, name, decimal, self.exact, doubts_dots=is_foreign)
            self._check_unit(table, name, numbers)
            found[name] = numbers.values
        for name, form in self.dates.items():
            found[name] = as_days(table, name, opening.date_format or form, self.exact)[0]
        return found | {name: as_hours(table, name) for name in self.times}

    def _check_unit(self, table: Table, name: str, numbers: Numbers) -> None:
        unit, trained = numbers.unit, self.units.get(name, "")
        if numbers.currency and unit == trained and self.currencies.get(name):
            unit, trained = numbers.currency, self.currencies[name]
        # A bare number is taken to be in training's unit, but 50 and 50% may or may not be the same.
        if singular(unit) != singular(trained) and (unit or trained == "%") and np.nan_to_num(numbers.values).any():
            raise InputError(
                f"{table.name}, column {name!r}: the unit is {unit or 'none'}, but in training it was "
                f"{trained or 'none'}. Write its cells as they were in training."
            )

    def continuous(self, measures: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        """Return a row for each sample, with the parts of its dates and times."""
        columns = [measures[name] for name in self.numbers]
        for days in (measures[name] for name in self.dates):
            season = 2 * np.pi * days / 365.2425
            columns += [days, (days // 1 + 3) % 7, np.sin(season), np.cos(season), days % 1 * 24]
        for hours in (measures[name] for name in self.times):
            columns += [hours, np.sin(2 * np.pi * hours / 24), np.cos(2 * np.pi * hours / 24)]
        return np.array(columns).reshape(len(columns), count).T

    def codes(self, categorical: Mapping[str, Cells], count: int) -> np.ndarray:
        """Return each category's place among the one-hot values, or −1."""
        codes, start, cased = np.empty((count, len(self.categories)), np.int32), 0, set(self.cased)
        for column, (name, values) in enumerate(self.categories.items()):
            places = {value: start + place for place, value in enumerate(values)}
            key, cells = _as_spelt if name in cased else _category, categorical[name]
            if name in cased:  # a new spelling still counts where it can only mean one value
                shared = Counter(map(_category, values))
                places = {_category(v): p for v, p in places.items() if shared[_category(v)] == 1} | places
                places |= {t: places[k] for t in cells.texts if t not in places and shared[k := _category(t)] == 1}
            codes[:, column] = cells.spread([places.get(key(text), -1) for text in cells.texts])
            start += len(values)
        return codes

    def fit(self, continuous: np.ndarray, categorical: Mapping[str, Cells], rows: np.ndarray) -> None:
        """Learn from the training `rows`."""
        for place, column in enumerate(continuous.T):
            values = column[rows]
            if (is_missing := np.isnan(values)).any():
                self.flagged.append(place)
                values = np.zeros(1) if is_missing.all() else values[~is_missing]
            mean, std = float(values.mean()), float(values.std()) if np.ptp(values) else 0.0
            self.mean.append(mean)
            self.std.append(std)
            self.bin_edges.append(_bin_edges(((values - mean) * (1 / std if std else 0.0)).astype(np.float32)))
        for name, cells in categorical.items():
            self._fit_categories(name, cells.counts(rows))

    def _fit_categories(self, name: str, spelt: dict[str, int]) -> None:
        if meant := meant_spellings(spelt, _category):
            self.cased.append(name)
            note(f"In the column {name!r} letter case counts, as {listed(meant)} are each used throughout.")
        counts: Counter[str] = Counter()
        for text, count in spelt.items():
            counts[_as_spelt(text) if meant else _category(text)] += count
        ranked = sorted(counts, key=lambda value: (-counts[value], value))[:MOST_CATEGORIES]
        self.categories[name] = sorted(value for value in ranked if counts[value] > 1)  # a lone value is a name
        if sum(counts[value] for value in self.categories[name]) < counts.total() / 2:
            note(f"Most values of {name!r} are rare, such as {ranked[-1][:40]!r}, so that column teaches little.")

    def features(self, continuous: np.ndarray, codes: np.ndarray) -> Tensor:
        one_hot = np.zeros((len(codes), 1 + sum(map(len, self.categories.values()))), np.float32)
        np.put_along_axis(one_hot, codes, 1, axis=1)  # −1 lands in the spare last column
        standard = np.nan_to_num((continuous - self.mean) * self.scales).clip(-_FURTHEST, _FURTHEST)
        parts = [standard, np.isnan(continuous[:, self.flagged]), one_hot[:, :-1]]
        return torch.from_numpy(np.ascontiguousarray(np.concatenate(parts, axis=1, dtype=np.float32)))

    def batches(self, source: Any, batch_size: int, opening: Opening | None = None) -> Iterator[tuple[Names, Tensor]]:
        for names, continuous, codes in self._parts(source, opening or Opening()):
            for start in range(0, len(codes), batch_size):
                rows = slice(start, start + batch_size)
                yield {name: cells[rows] for name, cells in names.items()}, self.features(continuous[rows], codes[rows])

    def _parts(self, source: Any, opening: Opening) -> Iterator[tuple[Names, np.ndarray, np.ndarray]]:
        if isinstance(source, np.ndarray | Tensor):
            if source.ndim != 2 or source.shape[1] != len(self.numbers) or self.columns != self.numbers:
                raise InputError(f"This model takes rows with the columns {', '.join(self.columns)}.")
            yield {}, np.asarray(source, np.float64), np.zeros((len(source), 0), np.int32)
            return
        tables = read_parts(source, Sought(self.columns, self.header), opening)
        for table, names in identifiers_in(tables, self.identifiers, self.columns):
            categorical = {name: table.cells(name) for name in self.categories}
            codes = self.codes(categorical, len(table))
            self._note_unseen(categorical, codes)
            yield names, self.continuous(self.measures(table, opening), len(table)), codes

    def _note_unseen(self, categorical: Mapping[str, Cells], codes: np.ndarray) -> None:
        for (name, cells), own in zip(categorical.items(), codes.T, strict=True):
            if not 0 < len(self.categories[name]) < MOST_CATEGORIES:  # such a column always has unseen values
                continue
            unseen = (own < 0) & cells.spread([bool(_category(text)) for text in cells.texts])
            if unseen.any():
                example = cells.texts[cells.places[unseen.argmax()]][:40]
                note(f"The model has learnt nothing about some values of {name!r}, such as {example!r}.")

    def example(self) -> Tensor:
        return torch.rand(2, len(self.feature_names), generator=torch.Generator().manual_seed(0))

    def model_args(self) -> dict[str, Any]:
        return {"num_features": len(self.feature_names), "bin_edges": self.bin_edges}

    def display(self, x: Tensor) -> list[str]:
        count, names = len(self.mean), self.feature_names
        rows = []
        for row in x.double().numpy():
            values = row[:count] * self.std + self.mean
            cells = [f"{name} {value:.4g}" for name, value in zip(names, values, strict=False)][:8]
            shares = [(name, share) for name, share in zip(names[count:], row[count:], strict=True) if share > 0.005]
            rows.append(
                ", ".join(cells + [name + (f" ({share:.0%})" if share < 0.995 else "") for name, share in shares[:6]])
            )
        return rows
