"""The DataModule for labelled text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge
from torch import Tensor
from torch.utils.data import Dataset

from lightning_reg.augment import Compose
from lightning_reg.core.arguments import checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.data.base import DataModule, given_splits
from lightning_reg.data.labelled_tables import Task, group_rows, label_tables
from lightning_reg.data.labels import read_datasets
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.splits import Index, Rows
from lightning_reg.data.table_files import plain, read_table
from lightning_reg.data.text.tokenizer import TextEncoder, published_tokenizer, token_steps, train_tokenizer


class TextDataModule(DataModule[TextEncoder]):
    """Labelled texts as padded `N×T` token ids.

    Args:
        path: A CSV, TSV, JSON Lines, Parquet or xlsx file; a data frame; or a `Dataset` of (text, label).
        text: The column with the texts.
        target: The column with the labels.
        tokenizer: A Hugging Face model's name. By default one of `vocab_size` is fitted on the training split.
        lowercase: Whether a fitted tokenizer ignores letter case.
        max_length: Longer texts are cut to this many tokens.
        transform: Training augmentation of strings or of token ids. Any other callable gets a list of strings.
        group: A column. Rows with the same value stay in one split, as identical texts always do.
        columns: The names of all columns, for files without a header.
        labels: Renames values of the target.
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
        encoding: str = "utf-8-sig",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.text, self.target, self.task, self.group, self.labels = text, target, task, group, labels or {}
        self.tokenizer, self.vocab_size, self.max_length = tokenizer, vocab_size, max_length
        self.lowercase = lowercase
        self.transform, self.columns, self.encoding = transform, columns, encoding
        self._given = given_splits(path, val_path, test_path)

    @cached_property
    def _source(self) -> tuple[list[str], Index]:
        settings = (self.text, self.target, self.task, self.group, self.labels, self.columns, self.encoding)
        return remembered(_read_texts, self._given, *settings)

    def _read_index(self) -> Index:
        return self._source[1]

    def _texts(self, split: str) -> list[str]:
        return [self._source[0][row] for row in self.splits[split].tolist()]

    def _fit_encoder(self) -> TextEncoder:
        reading: dict[str, Any] = {"column": self.text, "header": self.columns, "encoding": self.encoding}
        if self.tokenizer is None:
            return TextEncoder(
                train_tokenizer(self._texts("train"), self.vocab_size, self.lowercase), self.max_length, **reading
            )
        description, pad_id, mask_id = published_tokenizer(self.tokenizer)
        return TextEncoder(description, self.max_length, pad_id, mask_id, **reading)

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
    given: dict[str, Any],
    text: str,
    target: str,
    task: Task,
    group: str | None,
    labels: dict[str, str],
    header: list[str] | None,
    encoding: str,
) -> tuple[list[str], Index]:
    groups = None
    if isinstance(given["train"], Dataset):
        inputs, index = read_datasets(given, group, numbers=task == "regression")
        texts = [str(item).strip() for item in inputs]
    else:
        tables = {split: read_table(source, [text, target], header, encoding) for split, source in given.items()}
        labelled = label_tables(tables, target, task, labels)
        texts, index, groups = (labelled.column(text), labelled.index, labelled.column(group) if group else None)
    if not any(texts):
        raise ArgumentError("text", f"{text!r} is empty in every row.")
    index.groups = group_rows(list(map(plain, texts)), groups)
    return texts, index
