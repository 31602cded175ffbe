"""Columns as a model sees them: standardised numbers, flags for missing ones, then one-hot categories.

One-hot rows can be mixed, which mixes the categories' embeddings. Their codes never could.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.data.cells import MISSING, as_days, as_numbers, unit_of
from lightning_reg.data.encoder import Encoder
from lightning_reg.data.table_files import Table, plain, read_chunks

MOST_CATEGORIES = 256  # in a column; rarer ones, like unseen ones, give all zeros
_DATE_PARTS = ("day", "weekday", "sine of the season", "cosine of the season", "hour")
_ROWS_A_BIN = 100  # so that its weights can be learnt
_FURTHEST = 1e4  # standard deviations


def _category(cell: str) -> str:
    return "" if cell.casefold() in MISSING else plain(cell).removesuffix(".0").rstrip(".")


def _bin_edges(values: np.ndarray) -> list[float]:
    """Return every value of a column that repeats a few, such as prices, and quantiles of any other."""
    distinct = np.unique(values)
    if len(distinct) <= min(MOST_CATEGORIES, len(values) // _ROWS_A_BIN):
        return distinct.tolist()
    shares = np.linspace(0, 1, 1 + int(np.clip(len(values) // _ROWS_A_BIN, 2, 16)))
    return np.unique(np.quantile(values, shares, method="nearest")).tolist()


@dataclass
class TabularEncoder(Encoder):
    kind = "tabular"

    numbers: list[str]
    dates: dict[str, str | None]  # with their formats
    categories: dict[str, list[str]]
    decimal: str | None = None
    header: list[str] | None = None
    encoding: str = "utf-8-sig"
    units: dict[str, str] = field(default_factory=dict)  # of the numbers
    # For each continuous value.
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    bin_edges: list[list[float]] = field(default_factory=list)
    flagged: list[int] = field(default_factory=list)

    @property
    def continuous_names(self) -> list[str]:
        return [*self.numbers, *(f"{name}: {part}" for name in self.dates for part in _DATE_PARTS)]

    @property
    def feature_names(self) -> list[str]:
        names = self.continuous_names
        one_hot = [f"{name} = {value or 'missing'}" for name, values in self.categories.items() for value in values]
        return [*names, *(f"{names[place]} is missing" for place in self.flagged), *one_hot]

    @property
    def scales(self) -> np.ndarray:
        """1/std, and 0 for a column that was constant: the model has learnt nothing about it."""
        return np.array([1 / std if std else 0.0 for std in self.std])

    def continuous(self, table: Table) -> np.ndarray:
        """Return the numbers and the parts of the dates as they are, with NaN for missing ones."""
        columns = [as_numbers(table, name, self.decimal) for name in self.numbers]
        for name, values in zip(self.numbers, columns, strict=True):
            unit, trained = unit_of(table.column(name)), self.units.get(name, "")
            # A bare number is taken to be in training's unit, but 50 and 50% may or may not be the same.
            if unit != trained and (unit or trained == "%") and not np.isnan(values).all():
                raise InputError(
                    f"{table.name}, column {name!r}: the unit is {unit or 'none'}, but in training it was "
                    f"{trained or 'none'}."
                )
        for name, form in self.dates.items():
            days, _ = as_days(table, name, form)
            season = 2 * np.pi * days / 365.2425
            columns += [days, (days // 1 + 3) % 7, np.sin(season), np.cos(season), days % 1 * 24]
        return np.array(columns).reshape(len(columns), len(table)).T

    def codes(self, table: Table) -> np.ndarray:
        """Return each category's place among the one-hot values, or −1."""
        columns, start = [], 0
        for name, values in self.categories.items():
            places = {value: start + place for place, value in enumerate(values)}
            cells = table.column(name)
            by_cell = {cell: places.get(_category(cell), -1) for cell in set(cells)}
            columns.append([by_cell[cell] for cell in cells])
            start += len(values)
        return np.array(columns, np.int32).reshape(len(columns), len(table)).T

    def fit(self, continuous: np.ndarray, categorical: dict[str, Sequence[str]]) -> None:
        """Learn from the training rows."""
        for place, column in enumerate(continuous.T):
            values = column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1)
            self.mean.append(float(values.mean()))
            self.std.append(float(values.std()) if np.ptp(values) else 0.0)
            values = (values - self.mean[-1]) * self.scales[-1]
            self.bin_edges.append(_bin_edges(values.astype(np.float32)))
            if np.isnan(column).any():
                self.flagged.append(place)
        for name, cells in categorical.items():
            counts: Counter[str] = Counter()
            for cell, count in Counter(cells).items():
                counts[_category(cell)] += count
            ranked = sorted(counts, key=lambda value: (-counts[value], value))[:MOST_CATEGORIES]
            self.categories[name] = sorted(value for value in ranked if counts[value] > 1)  # a lone value is a name
            if sum(counts[value] for value in self.categories[name]) < len(cells) / 2:
                warnings.warn(
                    f"Most values of {name!r} are rare, such as {cells[0][:40]!r}, so that column teaches little.",
                    stacklevel=1,
                )

    def features(self, continuous: np.ndarray, codes: np.ndarray) -> Tensor:
        one_hot = np.zeros((len(codes), 1 + sum(map(len, self.categories.values()))), np.float32)
        np.put_along_axis(one_hot, codes, 1, axis=1)  # −1 lands in the spare last column
        standard = np.nan_to_num((continuous - self.mean) * self.scales).clip(-_FURTHEST, _FURTHEST)
        parts = [standard, np.isnan(continuous[:, self.flagged]), one_hot[:, :-1]]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def batches(self, source: Any, batch_size: int) -> Iterator[tuple[list[str] | None, Tensor]]:
        if isinstance(source, np.ndarray | Tensor):
            if source.ndim != 2 or source.shape[1] != len(self.numbers) or self.dates or self.categories:
                raise InputError(
                    "This model takes rows with the columns "
                    f"{', '.join([*self.numbers, *self.dates, *self.categories])}."
                )
            parts: Any = [(np.asarray(source, np.float64), np.zeros((len(source), 0), np.int32))]
        else:
            tables = read_chunks(
                source, [*self.numbers, *self.dates, *self.categories], self.header, self.encoding, 16_384
            )
            parts = ((self.continuous(table), self.codes(table)) for table in tables)
        for continuous, codes in parts:
            for start in range(0, len(codes), batch_size):
                yield None, self.features(continuous[start : start + batch_size], codes[start : start + batch_size])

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
