"""Folds and bootstrap samples of a user's training loader, inside what its own sampler gives."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import BatchSampler

from lightning_reg.core.errors import InputError
from lightning_reg.data.digests import of_array
from lightning_reg.data.splits import spread
from lightning_reg.engine.loaders import is_indexed, known_rows, sampler_of
from lightning_reg.engine.randomness import borrowed_randomness, seed_generators

_MOST_EPOCHS, _QUIET_EPOCHS = 100, 5
_SAMPLES_COMPARED = 64


def fresh_copy(loader: Any) -> Any:
    """Return a loader over the same dataset whose sampler and generator no earlier trial has drawn from."""
    if not is_indexed(loader):
        return loader
    shared = {id(loader.dataset): loader.dataset, id(loader.collate_fn): loader.collate_fn}
    twin = copy.copy(loader)
    drawing = {name: getattr(loader, name) for name in ("sampler", "batch_sampler", "generator")}
    vars(twin).update(copy.deepcopy(drawing, shared), _iterator=None)  # a DataLoader refuses `setattr` for these
    return twin


def fingerprint(train: Any, val: Any) -> list[Any]:
    """Return the loaders' sizes, and a digest of some validation samples if they are the same at each reading."""
    sizes = [len(loader.dataset) if is_indexed(loader) else None for loader in (train, val)]
    if not sizes[1]:
        return sizes

    def digest() -> str:
        samples = [val.dataset[row] for row in spread(np.arange(len(val.dataset)), _SAMPLES_COMPARED)]
        values = [np.zeros(0, np.uint8)]
        apply_to_collection(samples, (Tensor, np.ndarray, int, float, str), lambda value: values.append(_bytes(value)))
        return f"{of_array(np.concatenate(values)):016x}"

    with borrowed_randomness(torch.device("cpu")):
        first, second = digest(), digest()
    return [*sizes, first if first == second else None]


def _bytes(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense().float().numpy()
    is_numeric = isinstance(value, np.ndarray) and value.dtype != object
    return np.frombuffer(value.tobytes() if is_numeric else repr(value).encode(), np.uint8)


def folded(loader: Any, fold: int, folds: int) -> tuple[Any, Any]:
    """Return loaders for training and for validation."""
    rows = _rows(loader)
    parts = np.random.default_rng(0).permutation(len(loader.dataset)) % folds  # for rows that only some epochs give
    parts[rows] = np.random.default_rng(0).permutation(len(rows)) % folds
    held = rows[parts[rows] == fold]
    if sampler_of(loader) is None:  # its batches may be the only ones that can be collated
        batches = ([row for row in batch if parts[row] == fold] for batch in fresh_copy(loader).batch_sampler)
        val = _with(loader, batch_sampler=list(filter(None, batches)))
    else:
        val = _on_sampler(loader, held.tolist(), keeps_all=True)
    return _repeated(loader, parts != fold), val


def resampled(loader: Any, seed: int) -> Any:
    rows = _rows(loader)
    drawn = rows[np.random.default_rng(seed).integers(len(rows), size=len(rows))]
    return _repeated(loader, np.bincount(drawn, minlength=len(loader.dataset)))


def _rows(loader: Any) -> np.ndarray:
    if not is_indexed(loader):
        raise InputError("Folds and resamples need one training DataLoader, over a dataset with `__getitem__`.")
    rows = known_rows(loader)
    return _rows_drawn(fresh_copy(loader)) if rows is None else np.unique(rows)


def _rows_drawn(loader: Any) -> np.ndarray:
    """A sampler that draws with replacement shows its rows only over several epochs."""
    sampler, is_given = sampler_of(loader), np.zeros(len(loader.dataset), bool)
    with borrowed_randomness(torch.device("cpu")):
        seed_generators(0)  # so that every trial finds the same rows
        quiet_epochs = 0
        for _ in range(_MOST_EPOCHS):
            rows = np.concatenate(list(loader.batch_sampler)) if sampler is None else np.fromiter(sampler, np.int64)
            quiet_epochs = quiet_epochs + 1 if is_given[rows].all() else 0
            is_given[rows] = True
            if is_given.all() or quiet_epochs == _QUIET_EPOCHS:
                break
    return np.flatnonzero(is_given)


def _repeated(loader: Any, counts: np.ndarray) -> Any:
    loader = fresh_copy(loader)
    sampler = sampler_of(loader)
    if sampler is None:
        return _with(loader, batch_sampler=_Repeating(loader.batch_sampler, counts, is_batched=True))
    return _on_sampler(loader, _Repeating(sampler, counts, is_batched=False), keeps_all=False)


def _on_sampler(loader: Any, sampler: Any, keeps_all: bool) -> Any:
    if loader.batch_sampler is None:
        return _with(loader, sampler=sampler)
    batches = BatchSampler(sampler, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last and not keeps_all)
    return _with(loader, sampler=sampler, batch_sampler=batches)


def _with(loader: Any, **changes: Any) -> Any:
    twin = copy.copy(loader)
    vars(twin).update(changes, _iterator=None)
    return twin


class _Repeating:
    """Gives each of a sampler's rows as often as `counts` says, which may be never. Every epoch is equally long."""

    def __init__(self, sampler: Any, counts: np.ndarray, is_batched: bool) -> None:
        self._sampler, self._counts, self._is_batched = sampler, counts.astype(np.int64), is_batched
        self._length = len(self._one_pass())

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        passes = iter(self._one_pass, [])  # a sampler that draws with replacement may fall short in one
        return islice((item for each in passes for item in each), self._length)

    def _one_pass(self) -> list[Any]:
        if self._is_batched:
            return list(filter(None, map(self._rows, self._sampler)))
        return self._rows(self._sampler)

    def _rows(self, given: Any) -> list[int]:
        rows = np.fromiter(given, np.int64)
        repeated = np.repeat(rows, self._counts[rows])
        if self._counts.max() > 1 and not self._is_batched:  # or a row's copies would fill one batch
            repeated = np.random.default_rng(rows[:16]).permutation(repeated)
        return repeated.tolist()
