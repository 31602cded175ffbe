"""Text as token ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

from lightning_reg.core.errors import ArgumentError, InputError, first_line
from lightning_reg.core.extras import require
from lightning_reg.core.strength import copy_sharing_levels
from lightning_reg.data.encoder import Encoder, Names
from lightning_reg.data.paths import Opening, existing, open_text, suffix_of
from lightning_reg.data.tables.header import Sought
from lightning_reg.data.tables.identifiers import identifiers_in
from lightning_reg.data.tables.sources import read_parts

_SPECIAL = ["[PAD]", "[UNK]", "[MASK]"]


@dataclass
class TextEncoder(Encoder):
    kind = "text"

    tokenizer_json: str
    max_length: int
    pad_id: int = 0
    mask_id: int = 2
    column: str | None = None
    header: list[str] | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_length)
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.get_vocab_size()

    @property
    def special_ids(self) -> tuple[int, ...]:
        added = self.tokenizer.get_added_tokens_decoder()
        return tuple(sorted({self.pad_id, *(number for number, token in added.items() if token.special)}))

    def ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        # In pieces, because an encoding is many times larger than its ids.
        pieces = (self.tokenizer.encode_batch_fast(list(texts[at : at + 1024])) for at in range(0, len(texts), 1024))
        return [np.array(encoding.ids, np.int32) for piece in pieces for encoding in piece]

    def pad(self, rows: Sequence[np.ndarray]) -> Tensor:
        # To a multiple of 8, so that few shapes occur.
        batch = np.full((len(rows), min(self.max_length, max(map(len, rows)) // 8 * 8 + 8)), self.pad_id, np.int64)
        for target, row in zip(batch, rows, strict=True):
            target[: len(row)] = row
        return torch.from_numpy(batch)

    def batches(self, source: Any, batch_size: int, opening: Opening | None = None) -> Iterator[tuple[Names, Tensor]]:
        for names, texts in self._parts(source, opening or Opening(), batch_size):
            for start in range(0, len(texts), batch_size):
                rows = slice(start, start + batch_size)
                yield {name: cells[rows] for name, cells in names.items()}, self.pad(self.ids(texts[rows]))

    def _parts(self, source: Any, opening: Opening, size: int) -> Iterator[tuple[Names, list[str]]]:
        if isinstance(source, str | Path) and suffix_of(source) == ".txt":
            with open_text(existing(source, "input"), opening.encoding) as file:
                yield from self._parts(file, opening, size)
        elif isinstance(source, str | Path) or hasattr(source, "columns"):
            column = self.column or "text"
            for table, names in identifiers_in(
                read_parts(source, Sought([column], self.header), opening), [], [column]
            ):
                yield names, table.cells(column).by_row()
        else:
            remaining = iter(source)
            while texts := list(islice(remaining, size)):
                for other in (text for text in texts if not isinstance(text, str)):
                    raise InputError(f"A text model takes a file or strings, got a {type(other).__name__}.")
                yield {}, [text.strip() for text in texts]

    def example(self) -> Tensor:
        return torch.randint(self.vocab_size, (2, min(8, self.max_length)), generator=torch.Generator().manual_seed(0))

    def model_args(self) -> dict[str, Any]:
        tokens = [self.tokenizer.id_to_token(number) or "" for number in range(self.vocab_size)]
        return {"vocab_size": self.vocab_size, "tokens": tokens, "pad_id": self.pad_id, "max_length": self.max_length}

    def display(self, x: Tensor) -> list[str]:
        rows = ([number for number in row if number != self.pad_id][:60] for row in x.tolist())
        return [self.tokenizer.decode(row, skip_special_tokens=False) for row in rows]


def train_tokenizer(texts: Iterable[str], vocab_size: int, lowercase: bool = False, lossless: bool = False) -> str:
    """Fit byte-pair merges: on words for classifying, or on raw bytes for a language model."""
    tokenizer = Tokenizer(models.BPE(unk_token=_SPECIAL[1]))
    if lossless:
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), *[normalizers.Lowercase()] * lowercase])
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace()]
        )
        tokenizer.decoder = decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if lossless else []
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, min_frequency=2, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def published_tokenizer(name: str) -> tuple[str, int, int]:
    """Return a Hugging Face model's tokenizer, with its ids for padding and for masking."""
    try:
        tokenizer = require("transformers", "text").AutoTokenizer.from_pretrained(name)
    except OSError as error:
        raise ArgumentError("tokenizer", f"cannot load {name!r}: {first_line(error)}") from None
    mask = tokenizer.unk_token_id if tokenizer.mask_token_id is None else tokenizer.mask_token_id
    if tokenizer.pad_token_id is None or mask is None:
        raise ArgumentError("tokenizer", f"{name!r} has no padding token. Choose an encoder, such as a BERT.")
    return tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token_id, mask


def token_steps(steps: list[Any], encoder: TextEncoder) -> list[Any]:
    """Return copies of masking transforms that know this tokenizer's special tokens."""
    bound = list(map(copy_sharing_levels, steps))
    for step in (step for step in bound if hasattr(step, "mask_id")):
        step.mask_id = encoder.mask_id if step.mask_id is None else step.mask_id
        step.special_ids = encoder.special_ids
    return bound
