"""A fixed sample of the training data, free of augmentation."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_reg.callbacks.base import warn
from lightning_reg.engine.batches import batch_size_of, copied, on_device, tensors_in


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
        found = [targets_of(batch) for batch in self.batches]
        return (
            torch.cat([part.flatten() for part in found if part is not None])
            if found and found[0] is not None
            else None
        )


def targets_of(batch: Any) -> Tensor | None:
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Tensor)
    return batch[1] if is_pair else None


def _clean_loader(trainer: Any, size: int) -> Iterable[Any]:
    if hasattr(trainer.datamodule, "clean_train_dataloader"):
        return trainer.datamodule.clean_train_dataloader()
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
        return ()
    # A sampler may keep part of the dataset for validation.
    rows = torch.as_tensor(getattr(loader.sampler, "indices", range(len(loader.dataset))))  # type: ignore[arg-type]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:size]]
    sample = DataLoader(loader.dataset, loader.batch_size, sampler=rows.tolist(), collate_fn=loader.collate_fn)
    first, again = (tensors_in(next(iter(sample))) for _ in range(2))
    same = all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in zip(first, again, strict=False))
    if not same:
        warn(
            trainer,
            "The training dataset augments its samples, so OverfitMonitor's gap will be too small. Give it a "
            "`clean_loader`.",
        )
    return sample
