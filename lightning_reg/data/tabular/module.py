"""The DataModule for tables."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_reg.augment import Compose
from lightning_reg.core.arguments import checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.data.base import DataModule, given_splits
from lightning_reg.data.cells import as_days, decimal_point, holds_dates, holds_numbers, unit_of
from lightning_reg.data.labelled_tables import Task, group_rows, label_tables
from lightning_reg.data.labels import read_datasets, read_pair
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.splits import Index, Rows
from lightning_reg.data.table_files import Table, read_table
from lightning_reg.data.tabular.encoder import TabularEncoder


@dataclass
class _Parsed:
    index: Index
    reason: str
    unfitted: TabularEncoder
    continuous: np.ndarray
    categorical: Table


class TabularDataModule(DataModule[TabularEncoder]):
    """A table of numbers, dates and categories, with gaps, as rows of floats.

    Args:
        path: A CSV, TSV, JSON Lines, Parquet or xlsx file; a data frame; or a `Dataset` of (numbers, target).
        target: The column to predict.
        task: By default classification if the target holds names, or at most 12 different whole numbers.
        transform: Training augmentation of the standardised continuous columns, or mixing.
        group: A column. Rows with the same value stay in one split, as identical rows always do.
        categorical: Columns to take as categories, whatever they hold.
        drop: Columns to leave out.
        columns: The names of all columns, for files without a header.
        labels: Renames values of the target.
        decimal: The decimal separator, where the file leaves it open.
        date_format: For `strptime`, where the file leaves it open.
        **shared: The arguments of `DataModule`.
    """

    encoder_class = TabularEncoder

    @checked
    def __init__(
        self,
        path: Any,
        target: str | None = None,
        *,
        task: Task | None = None,
        transform: Any = None,
        val_path: Any = None,
        test_path: Any = None,
        group: str | None = None,
        categorical: str | list[str] | None = None,
        drop: str | list[str] | None = None,
        columns: list[str] | None = None,
        labels: dict[str, str] | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        encoding: str = "utf-8-sig",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if target is None and not isinstance(path, Dataset):
            raise ArgumentError("target", "is needed: the name of the column to predict.")
        self.transform = transform
        self._given = given_splits(path, val_path, test_path)
        categorical, drop = ([names] if isinstance(names, str) else names or [] for names in (categorical, drop))
        self._reading = _Reading(
            target or "", task, group, categorical, drop, columns, labels or {}, decimal, date_format, encoding
        )

    @cached_property
    def _parsed(self) -> _Parsed:
        return remembered(_parse, self._given, self._reading)

    def _read_index(self) -> Index:
        return self._parsed.index

    def _fit_encoder(self) -> TabularEncoder:
        rows, parsed = self.splits["train"], self._parsed
        encoder = replace(parsed.unfitted, categories={}, mean=[], std=[], bin_edges=[], flagged=[])
        encoder.fit(parsed.continuous[rows], dict(parsed.categorical.take(rows.tolist()).columns))
        if not encoder.feature_names:
            raise ArgumentError("path", "has no column to learn from, beside the target.")
        return encoder

    def _make_stages(self, split: str) -> Stages:
        steps = self._transforms_by_stage("rows", "mix")
        if steps["rows"] and not self.encoder.mean:
            raise ArgumentError("transform", "the table has no continuous column to add noise to. Remove the noise.")
        rows = _Rows(
            self.encoder, self._parsed.continuous, self.encoder.codes(self._parsed.categorical), Compose(steps["rows"])
        )
        return Stages(rows.load, rows.augment, Compose(steps["mix"])) if split == "train" else Stages(rows.load)

    def findings(self, module: Any) -> dict[str, Any]:
        found = super().findings(module) | {"task_reason": self._parsed.reason}
        return found | (
            {"coefficients": self.coefficients(module)} if getattr(module.model, "is_linear", False) else {}
        )

    @torch.no_grad()
    def coefficients(self, module: Any) -> dict[str, float]:
        """Return a linear model's slope for one unit of each column, and its intercept.

        For two classes they give the log-odds of the second. For more, there is a set for each class.
        """
        encoder = self.encoder
        count = len(encoder.feature_names)
        outputs = module(torch.cat([torch.zeros(1, count), torch.eye(count)]).to(module.device)).double().cpu().numpy()
        outputs = outputs[:, 1:] - outputs[:, :1] if self.num_classes == 2 else outputs
        slopes = outputs[1:] - outputs[0]
        slopes[: len(encoder.std)] *= encoder.scales[:, None]
        intercepts = outputs[0] - encoder.mean @ slopes[: len(encoder.mean)]
        prefixes = [f"{name}: " for name in self.classes or ()] if self.num_classes > 2 else [""]
        return {
            prefix + name: float(value)
            for prefix, values in zip(prefixes, np.vstack([slopes, intercepts]).T, strict=True)
            for name, value in zip([*encoder.feature_names, "(intercept)"], values, strict=True)
        }


@dataclass
class _Rows:
    encoder: TabularEncoder
    continuous: np.ndarray
    codes: np.ndarray
    steps: Compose

    def load(self, rows: Rows) -> Tensor:
        return self.encoder.features(self.continuous[rows], self.codes[rows])

    def augment(self, x: Tensor) -> Tensor:
        count = len(self.encoder.mean)
        return torch.cat([self.steps(x[:, :count]), x[:, count:]], dim=1) if self.steps.transforms else x


@dataclass
class _Reading:
    target: str
    task: Task | None
    group: str | None
    categorical: list[str]
    drop: list[str]
    header: list[str] | None
    labels: dict[str, str]
    decimal: str | None
    date_format: str | None
    encoding: str


def _parse(given: dict[str, Any], how: _Reading) -> _Parsed:
    if isinstance(given["train"], Dataset):
        return _parse_datasets(given, how)
    tables = {split: read_table(source, [how.target], how.header, how.encoding) for split, source in given.items()}
    labelled = label_tables(tables, how.target, how.task, how.labels, how.decimal)
    train = labelled.tables["train"]
    left_out = set(map(train.spelling, filter(None, (how.target, how.group, *how.drop))))
    features = [name for name in train.columns if name not in left_out]
    unsettled = [name for name in features if name not in map(train.spelling, how.categorical)]
    numbers = [name for name in unsettled if holds_numbers(train.columns[name])]
    dates = [name for name in unsettled if name not in numbers and holds_dates(train.columns[name])]
    formats: dict[str, str | None] = {name: as_days(train, name, how.date_format)[1] for name in dates}
    encoder = TabularEncoder(numbers, formats, {}, how.decimal or decimal_point(train), how.header, how.encoding)
    encoder.units = {name: unit_of(train.columns[name]) for name in numbers}
    continuous = np.concatenate([encoder.continuous(table) for table in labelled.tables.values()])
    categorical = {name: labelled.column(name) for name in features if name not in numbers and name not in dates}
    contents = list(zip(map(bytes, continuous), *categorical.values(), strict=True))
    labelled.index.groups = group_rows(contents, labelled.column(how.group) if how.group else None)
    return _Parsed(labelled.index, labelled.reason, encoder, continuous, Table("", categorical, [0] * len(continuous)))


def _parse_datasets(given: dict[str, Any], how: _Reading) -> _Parsed:
    regression = how.task == "regression" if how.task else isinstance(read_pair(given["train"], 0)[1], float)
    inputs, index = read_datasets(given, how.group, numbers=regression)
    continuous = np.stack([np.asarray(row, np.float64).ravel() for row in inputs])
    index.groups = group_rows(list(map(bytes, continuous)), None)
    encoder = TabularEncoder(how.header or [f"x{place}" for place in range(continuous.shape[1])], {}, {})
    reason = "as was asked" if how.task else f"the targets are {'floats' if regression else 'not floats'}"
    return _Parsed(index, reason, encoder, continuous, Table("", {}, [0] * len(continuous)))
