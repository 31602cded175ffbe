"""The DataModule for tables."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_reg.augment import Compose
from lightning_reg.core.arguments import checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.data.base import DataModule, are_all_ours, given_splits
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.paths import UTF_8, Opening
from lightning_reg.data.splits import Index, Rows
from lightning_reg.data.tables.labelled import Target, Task
from lightning_reg.data.tabular.encoder import TabularEncoder
from lightning_reg.data.tabular.parsing import Parsed, Reading, parse, unfitted


class TabularDataModule(DataModule[TabularEncoder]):
    """A table of numbers, dates and categories, with gaps, as rows of floats.

    Args:
        path: A CSV, TSV, JSON or Parquet file; a workbook; a data frame; or a `Dataset` of (numbers, target).
        target: The column to predict.
        task: By default classification if the target holds names, or at most 12 different whole numbers.
        transform: Training augmentation of the standardised continuous columns, or mixing.
        group: A column. Rows with the same value stay in one split, as identical rows always do.
        categorical: Columns to take as categories, whatever they hold.
        drop: Columns to leave out.
        keep: Columns that stay features although they look like identifiers, or have no name.
        columns: The names of all columns, for files without a header.
        labels: Renames values of the target.
        decimal: The decimal separator, where the file leaves it open.
        date_format: For `strptime`, where the file leaves it open.
        encoding: Of text files.
        sheet: The one sheet to read. By default all that have the same columns are one table.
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
        keep: str | list[str] | None = None,
        columns: list[str] | None = None,
        labels: dict[str, str] | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        encoding: str = UTF_8,
        sheet: str | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if target is None and not isinstance(path, Dataset):
            raise ArgumentError("target", "is needed: the name of the column to predict.")
        self.transform = transform
        self._given = given_splits(path, val_path, test_path)
        lists = ([names] if isinstance(names, str) else names or [] for names in (categorical, drop, keep))
        wanted = Target(target or "", task, labels or {}, decimal)
        self._reading = Reading(wanted, Opening(encoding, sheet), columns, group, date_format, *lists)

    def _read_source(self) -> Parsed:
        how = self._reading
        if self._began_in == 1:
            opening = replace(how.opening, joins_sheets=False)
            how = replace(how, target=replace(how.target, exact=False), opening=opening)
        return remembered(parse, self._given, how, self._trained_with)

    def _read_index(self) -> Index:
        return self._source.index

    def _fit_encoder(self) -> TabularEncoder:
        rows, parsed = self.splits["train"], self._source
        encoder = unfitted(parsed.layout)
        encoder.fit(parsed.continuous, parsed.categorical, rows)
        if not encoder.feature_names:
            raise ArgumentError("path", "has no column to learn from, beside the target.")
        return encoder

    def _make_stages(self, split: str) -> Stages:
        steps = self._transforms_by_stage("rows", "mix")
        if steps["rows"] and not self.encoder.mean:
            raise ArgumentError("transform", "the table has no continuous column to add noise to. Remove the noise.")
        codes = self.encoder.codes(self._source.categorical, len(self.index.targets))
        rows = _Rows(self.encoder, self._source.continuous, codes, Compose(steps["rows"]))
        if split != "train":
            return Stages(rows.load)
        return Stages(rows.load, rows.augment, Compose(steps["mix"]), on_cuda=not are_all_ours(steps["rows"]))

    def findings(self, module: Any) -> dict[str, Any]:
        found = super().findings(module) | {"task_reason": self._source.reason}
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
        outputs = module(torch.cat([torch.zeros(1, count), torch.eye(count)]).to(module.device)).cpu().double().numpy()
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
