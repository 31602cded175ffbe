"""The DataModule for labelled text."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge
from torch import Tensor
from torch.utils.data import Dataset

from lightning_reg.augment import Compose
from lightning_reg.core.arguments import checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.data import digests
from lightning_reg.data.base import DataModule, given_splits
from lightning_reg.data.labels import read_datasets
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.notes import note
from lightning_reg.data.paths import UTF_8, Opening
from lightning_reg.data.splits import Index, Rows, group_rows
from lightning_reg.data.tables.header import Sought
from lightning_reg.data.tables.labelled import Target, Task, label_tables
from lightning_reg.data.tables.sources import read_table
from lightning_reg.data.tables.table import plain
from lightning_reg.data.text.tokenizer import TextEncoder, published_tokenizer, token_steps, train_tokenizer


class TextDataModule(DataModule[TextEncoder]):
    """Labelled texts as padded `N×T` token ids.

    Args:
        path: A CSV, TSV, JSON or Parquet file; a workbook; a data frame; or a `Dataset` of (text, label).
        text: The column with the texts.
        target: The column with the labels.
        tokenizer: A Hugging Face model's name. By default one of `vocab_size` is fitted on the training split.
        lowercase: Whether a fitted tokenizer ignores letter case.
        max_length: Longer texts are cut to this many tokens.
        transform: Training augmentation of strings or of token ids. Any other callable gets a list of strings.
        group: A column. Rows with the same value stay in one split, as identical texts always do.
        columns: The names of all columns, for files without a header.
        labels: Renames values of the target.
        encoding: Of text files.
        sheet: The one sheet to read. By default all that have the same columns are one table.
        **shared: The arguments of `DataModule`.
    """

    encoder_class = TextEncoder

    @checked
    def __init__(
        self,
        path: Any,
        text: str = "text",
        target: str = "label",
        *,
        task: Task = "classification",
        tokenizer: str | None = None,
        vocab_size: Annotated[int, Ge(100)] = 8000,
        lowercase: bool = True,
        max_length: Annotated[int, Ge(8)] = 256,
        transform: Any = None,
        val_path: Any = None,
        test_path: Any = None,
        group: str | None = None,
        columns: list[str] | None = None,
        labels: dict[str, str] | None = None,
        encoding: str = UTF_8,
        sheet: str | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.text, self.target, self.task, self.group, self.labels = text, target, task, group, labels or {}
        self.tokenizer, self.vocab_size, self.max_length = tokenizer, vocab_size, max_length
        self.lowercase = lowercase
        self.transform, self.columns, self.encoding, self.sheet = transform, columns, encoding, sheet
        self._given = given_splits(path, val_path, test_path)

    def _read_source(self) -> tuple[list[str], Index]:
        is_current = self._began_in > 1
        target = Target(self.target, self.task, self.labels, exact=is_current)
        opening = Opening(self.encoding, self.sheet, joins_sheets=is_current)
        return remembered(_read_texts, self._given, self.text, target, self.group, self.columns, opening)

    def _read_index(self) -> Index:
        return self._source[1]

    def _texts(self, split: str) -> list[str]:
        return [self._source[0][row] for row in self.splits[split].tolist()]

    def _fit_encoder(self) -> TextEncoder:
        reading: dict[str, Any] = {"column": self.text, "header": self.columns}
        if self.tokenizer is None:
            return TextEncoder(
                train_tokenizer(self._texts("train"), self.vocab_size, self.lowercase), self.max_length, **reading
            )
        description, pad_id, mask_id = published_tokenizer(self.tokenizer)
        return TextEncoder(description, self.max_length, pad_id, mask_id, **reading)

    def _continued(self, stored: TextEncoder) -> TextEncoder:
        return replace(stored, max_length=self.max_length)

    def _make_stages(self, split: str) -> Stages:
        steps, texts = self._transforms_by_stage("text", "tokens"), self._texts(split)
        ids = dict(zip(self.splits[split].tolist(), self.encoder.ids(texts), strict=True))
        if split != "train":
            return Stages(_Texts(self.encoder, self._source[0], ids, Compose([])).load)
        for step in steps["text"]:
            if hasattr(step, "prepare"):
                step.prepare(texts)
        lengths = np.zeros(len(self.index.targets), np.int32)
        lengths[list(ids)] = list(map(len, ids.values()))
        if long := int((lengths == self.encoder.max_length).sum()):
            note(f"{long} training text(s) reach data.max_length, {self.encoder.max_length} tokens, and are cut there.")
        load = _Texts(self.encoder, self._source[0], ids, Compose(steps["text"])).load
        return Stages(load, Compose(token_steps(steps["tokens"], self.encoder)), lengths=lengths)


@dataclass
class _Texts:
    encoder: TextEncoder
    texts: list[str]
    ids: dict[int, np.ndarray]
    rewrite: Compose

    def load(self, rows: Rows) -> Tensor:
        if self.rewrite.transforms:
            return self.encoder.pad(self.encoder.ids(self.rewrite([self.texts[row] for row in rows.tolist()])))
        return self.encoder.pad([self.ids[row] for row in rows.tolist()])


def _read_texts(
    given: dict[str, Any], text: str, target: Target, group: str | None, header: list[str] | None, opening: Opening
) -> tuple[list[str], Index]:
    groups = None
    if isinstance(given["train"], Dataset):
        inputs, index = read_datasets(given, group, numbers=target.task == "regression")
        texts = [str(item).strip() for item in inputs]
    else:
        sought = Sought([text, target.column], header)
        labelled = label_tables({split: read_table(source, sought, opening) for split, source in given.items()}, target)
        texts, index, groups = labelled.cells(text).by_row(), labelled.index, labelled.named_groups(group)
        labelled.note_unused([*sought.wanted, group or ""], f"a text model reads only {text!r}")
    if not any(texts):
        raise ArgumentError("text", f"{text!r} is empty in every row.")
    index.digests = digests.of_texts(texts)
    index.groups = group_rows(digests.of_texts(map(plain, texts)), groups)
    return texts, index
