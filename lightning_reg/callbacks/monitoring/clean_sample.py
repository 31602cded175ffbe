"""A fixed sample of the training data, free of augmentation."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_reg.engine.batches import batch_size_of, copied, find_target, tensors_in
from lightning_reg.engine.internals import on_device
from lightning_reg.engine.loaders import is_indexed, known_rows
from lightning_reg.engine.run_state import warn


class CleanSample:
    """Holds batches on the CPU. It never iterates the training loader, which that could disturb."""

    def __init__(self, trainer: Trainer, size: int, loader: Iterable[Any] | None) -> None:
        self.batches: list[Any] = []
        self._size_per_process = size / trainer.world_size
        self._is_full = False
        for batch in loader if loader is not None else _clean_loader(trainer, size):
            self.offer(batch)
            if self._is_full:
                break
        # Without a loader the first training batches have to do, which have been through the transfer hooks.
        self._from_loader = self._is_full = bool(self.batches)

    def offer(self, batch: Any) -> None:
        if not self._is_full:
            self.batches.append(copied(batch, "cpu"))
            # By the first batch's size, so that every process holds as many batches.
            self._is_full = len(self.batches) * batch_size_of(self.batches[0]) >= self._size_per_process

    def discard(self) -> None:
        self.batches, self._is_full = [], True

    def ready(self, trainer: Trainer) -> Iterator[Any]:
        for batch in self.batches:
            yield (
                on_device(trainer, copied(batch)) if self._from_loader else copied(batch, trainer.strategy.root_device)
            )

    def targets(self) -> Tensor | None:
        """Return the labels that count, if the batches show which they are."""
        found = [tensors_in(batch)[path].flatten() for batch in self.batches if (path := find_target(batch))]
        if not found:
            return None
        labels = torch.cat(found)
        return labels if labels.is_floating_point() else labels[labels.long() >= 0]


def _clean_loader(trainer: Any, size: int) -> Iterable[Any]:
    if hasattr(trainer.datamodule, "clean_train_dataloader"):
        return trainer.datamodule.clean_train_dataloader()
    loader = trainer.train_dataloader
    # A sampler may keep part of the dataset for validation.
    if not is_indexed(loader) or not loader.batch_size or (known := known_rows(loader)) is None:
        return ()
    rows = torch.as_tensor(known)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:size]]
    sample = DataLoader(loader.dataset, loader.batch_size, sampler=rows.tolist(), collate_fn=loader.collate_fn)
    try:
        first, again = (tensors_in(next(iter(sample))).values() for _ in range(2))
    except Exception:  # it may need what a worker sets up, and an observer must not end the run
        return ()
    dense = ((a, b) for a, b in zip(first, again, strict=False) if a.layout == torch.strided)
    if not all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in dense):
        warn(
            trainer,
            "The training dataset augments its samples, so OverfitMonitor's gap will be too small. Give it a "
            "`clean_loader`.",
        )
    return sample
