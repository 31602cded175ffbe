"""The DataModule for running text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge
from tokenizers import Tokenizer
from torch import Tensor

from lightning_reg.augment import Compose
from lightning_reg.core.arguments import AtLeastTwo, checked
from lightning_reg.data.base import DataModule, given_splits
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.paths import UTF_8, existing, open_text
from lightning_reg.data.splits import Index, Rows, consecutive_rows
from lightning_reg.data.text.tokenizer import TextEncoder, token_steps, train_tokenizer
from lightning_reg.functional.targets import IGNORE_INDEX

_PIECE = 500  # characters
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)|(?<=[^\W_])[^\w\]]")


@dataclass
class CorpusEncoder(TextEncoder):
    kind = "corpus"

    @cached_property
    def token_texts(self) -> list[str]:
        return [self.tokenizer.decode([number], skip_special_tokens=False) for number in range(self.vocab_size)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        tokenizer.enable_truncation(self.max_length, direction="left")  # the next token follows the last ones
        return tokenizer

    def answering(self, x: Tensor, outputs: Tensor) -> Tensor:
        return outputs[torch.arange(len(x)), (x != self.pad_id).sum(dim=1) - 1]

    def output_names(self) -> list[str]:
        return self.token_texts


class CorpusDataModule(DataModule[CorpusEncoder]):
    """A text file as windows of `context` tokens, each with the tokens that follow, for `LitLanguageModel`.

    Validation and test are the end of the text, not scattered windows, whose neighbours would give them away.

    Args:
        vocab_size: Of the byte-level tokenizer, which is fitted on the training part.
        transform: Masking of the input tokens.
        **shared: The arguments of `DataModule`.
    """

    encoder_class = CorpusEncoder

    @checked
    def __init__(
        self,
        path: str | Path,
        context: AtLeastTwo = 128,
        *,
        vocab_size: Annotated[int, Ge(259)] = 2000,
        transform: Any = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        encoding: str = UTF_8,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.context, self.vocab_size, self.transform, self.encoding = context, vocab_size, transform, encoding
        self._given = given_splits(path, val_path, test_path)

    def _read_source(self) -> dict[str, str]:
        texts = {split: _read(path, split, self.encoding) for split, path in self._given.items()}
        for split, fraction in (("test", self.test_fraction), ("val", self.val_fraction)):
            if split not in texts:
                cut = round(len(texts["train"]) * (1 - fraction))
                texts["train"], texts[split] = texts["train"][:cut], texts["train"][cut:]
        return texts

    def _fit_encoder(self) -> CorpusEncoder:
        return CorpusEncoder(remembered(_train, self._source["train"], self.vocab_size), self.context)

    def _read_index(self) -> Index:
        windows = {split: self._windows(text) for split, text in self._source.items()}
        tokens = np.concatenate(list(windows.values())).astype(np.int64)
        self._inputs = tokens[:, :-1]
        targets = np.where(tokens[:, 1:] == self.encoder.pad_id, IGNORE_INDEX, tokens[:, 1:])
        return Index(targets, None, consecutive_rows({split: len(rows) for split, rows in windows.items()}))

    def _windows(self, text: str) -> np.ndarray:
        """Return rows of `context + 1` tokens that overlap by one, so that every token is predicted once."""
        whole = CorpusEncoder(self.encoder.tokenizer_json, max_length=2**31)
        pieces = list(_pieces(text)) if self._began_in > 1 else text.splitlines(keepends=True)
        tokens = np.concatenate([np.zeros(0, np.int32), *whole.ids(pieces)])
        if len(tokens) < 2:
            return np.zeros((0, self.context + 1), np.int32)
        tokens = np.pad(tokens, (0, (1 - len(tokens)) % self.context), constant_values=self.encoder.pad_id)
        return np.lib.stride_tricks.sliding_window_view(tokens, self.context + 1)[:: self.context]

    def _make_stages(self, split: str) -> Stages:
        steps = token_steps(self._transforms_by_stage("tokens")["tokens"], self.encoder)
        self.index  # noqa: B018  (makes the inputs)
        return Stages(partial(_take, self._inputs), Compose(steps if split == "train" else []))

    @property
    def task_name(self) -> str:
        return "language modelling"

    @property
    def num_outputs(self) -> int:
        return self.encoder.vocab_size


def _read(path: str | Path, split: str, encoding: str) -> str:
    file = existing(path, "path" if split == "train" else f"{split}_path")
    with open_text(file, encoding) as opened:
        return opened.read()


def _pieces(text: str) -> Iterator[str]:
    """Yield the lines, and long ones in pieces: a tokenizer needs a hundred times the memory of its input.

    A piece ends after a word, where the tokenizer would cut anyway, so the tokens are the same.
    """
    for line in text.splitlines(keepends=True):
        start = 0
        while len(line) - start > 2 * _PIECE:
            gap = _BETWEEN_WORDS.search(line, start + _PIECE, start + 2 * _PIECE)
            end = gap.start() if gap else start + 2 * _PIECE
            yield line[start:end]
            start = end
        yield line[start:]


def _train(text: str, vocab_size: int) -> str:
    return train_tokenizer(_pieces(text), vocab_size, lossless=True)


def _take(inputs: np.ndarray, rows: Rows) -> Tensor:
    return torch.from_numpy(inputs[rows])
