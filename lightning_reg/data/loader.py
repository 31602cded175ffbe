"""The loader of every DataModule: whole batches, whose draws depend only on where they are in the run."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_reg.core.errors import InputError
from lightning_reg.core.strength import Levels
from lightning_reg.data.splits import Rows
from lightning_reg.data.workers import SharingArrays, naming_deaths, start_method, start_worker
from lightning_reg.engine import internals
from lightning_reg.engine.randomness import seeded
from lightning_reg.functional.devices import to_device

_BATCHES_SORTED_TOGETHER = 4

Stretch = tuple[int, int]  # of an epoch: the samples in a batch over all processes, and the number of such batches


def unchanged(x: Any) -> Any:
    return x


def unchanged_pair(x: Any, y: Tensor) -> tuple[Any, Tensor]:
    return x, y


@dataclass
class Stages:
    """How rows become a batch. All three draw from torch's generator, which the loader seeds for each."""

    load: Callable[[Rows], Any]  # in a worker, if there are any
    augment: Callable[[Any], Any] = unchanged  # beside `load`, unless `on_cuda`
    finish: Callable[[Any, Tensor], tuple[Any, Tensor]] = unchanged_pair  # on the device; it makes the batch larger
    lengths: np.ndarray | None = None  # of every row, where batches are padded
    on_cuda: bool = False  # whether `augment` runs on the GPU, when there is one of NVIDIA's


class _Ticket(NamedTuple):
    rows: Rows
    seeds: list[int]
    levels: list[Levels] | None = None  # for a worker, whose transforms are copies


class _Tickets:
    """An epoch's tickets. Each takes the transforms' strengths along, as they are when it is handed to a worker."""

    def __init__(self, levels: Sequence[Levels]) -> None:
        self.planned: list[_Ticket] = []
        self._levels = list(levels)

    def __len__(self) -> int:
        return len(self.planned)

    def __iter__(self) -> Iterator[_Ticket]:
        return (ticket._replace(levels=copy.deepcopy(self._levels)) for ticket in self.planned)


def batch_ends(count: int, batch_size: int, smallest: int) -> list[int]:
    """Return where each batch ends. A short last batch takes over half of the one before it."""
    ends = [*range(batch_size, count, batch_size), count]
    if len(ends) > 1 and count - ends[-2] < max(smallest, batch_size // 2):
        if batch_size // 2 >= smallest:
            ends[-2] -= batch_size // 2
        elif count - ends[-2] < smallest:
            del ends[-2]
    return ends


class _Job:
    """The part of the work that a worker can do."""

    def __init__(self, stages: Stages, augments: bool, levels: Sequence[Levels]) -> None:
        self._load, self._augment, self._levels = stages.load, stages.augment if augments else None, levels

    def __getitem__(self, ticket: _Ticket) -> Any:
        for own, sent in zip(self._levels, ticket.levels or (), strict=False):
            vars(own).update(vars(sent))
        try:
            with seeded(ticket.seeds[0]):
                x = self._load(ticket.rows)
                if self._augment:
                    torch.default_generator.manual_seed(ticket.seeds[1])
                    x = self._augment(x)
        except InputError as error:
            return error  # raised in a worker, its message would be buried in a traceback
        return x


class BatchLoader:
    """Yields `[x, y]`. Each sample comes once an epoch, over all processes together, with no padding.

    Every batch has seeds of its own, made from the seed, the epoch, its number and the rank. So the batches are
    the same with any number of workers, and an epoch can be taken up at any batch, with any batch size.
    """

    batch_sampler = None  # Lightning asks whatever has a `sampler`

    def __init__(
        self,
        rows: Rows,
        targets: np.ndarray,
        stages: Stages,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        num_workers: int,
        trainer: Trainer | None,
        levels: Sequence[Levels] = (),
    ) -> None:
        self.dataset, self.batch_size, self.num_workers = rows, batch_size, num_workers
        self._targets, self._stages, self._shuffle, self._seed = targets, stages, shuffle, seed
        self._trainer: Any = trainer
        self._rank, self._world = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        self._device = trainer.strategy.root_device if trainer else torch.device("cpu")
        self._step = batch_size * self._world
        self._smallest = self._world * (2 if shuffle and batch_size > 1 else 1)  # BatchNorm needs two
        if len(rows) < self._smallest:
            raise InputError(f"A split of {len(rows)} samples is too small for {self._world} processes.")
        self._length = len(batch_ends(len(rows), self._step, self._smallest))
        self._augments_on_device = stages.on_cuda and self._device.type == "cuda"
        self._job = _Job(stages, not self._augments_on_device, levels)
        self._tickets = _Tickets(levels)
        self._workers: DataLoader[Any] | None = None
        self._epoch = self._passes = 0
        self._resumed_epoch, self._is_resuming = -1, False
        self._stretches: list[Stretch] = []  # of that epoch, before the resume

    def __len__(self) -> int:
        return self._length

    @property
    def sampler(self) -> "BatchLoader":
        return self  # where Lightning looks for `set_epoch`

    @property
    def _iterator(self) -> Any:
        return getattr(self._workers, "_iterator", None)  # where Lightning looks for workers to shut down

    @_iterator.setter
    def _iterator(self, value: None) -> None:
        self._workers = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._passes = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.processed if self._trainer else 0
        stretches = list(self._stretches) if self._resumed_epoch == self._epoch else []
        # After a change of the batch size, the epoch's first numbers stand for batches of the earlier size.
        own = done - (len(self) - len(self._batches(self._epoch, stretches, self._step)) if stretches else 0)
        return {"epoch": self._epoch, "batches_done": done, "stretches": [*stretches, (self._step, own)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed_epoch = self._epoch = state["epoch"]
        self._stretches = list(state.get("stretches", [(self._step, state["batches_done"])]))  # format 1 has none
        self._is_resuming = True
        if self._trainer and self._stretches[-1][0] != self._step:
            remaining = len(self._batches(self._epoch, self._stretches, self._step))
            internals.move_to_batch(self._trainer, len(self) - remaining)

    def __iter__(self) -> Iterator[list[Any]]:
        # A generator: Lightning makes the iterator before it sets the epoch, and this waits for the first batch.
        epoch = self._epoch + self._passes
        self._passes += 1
        behind = self._stretches if self._is_resuming and self._resumed_epoch == epoch else []
        self._is_resuming = False
        self._tickets.planned = tickets = self._plan(epoch, behind) or self._plan(epoch, [])
        for ticket, x in zip(tickets, self._loaded(tickets), strict=True):
            if isinstance(x, InputError):
                raise x
            y = torch.from_numpy(self._targets[ticket.rows])
            with seeded(ticket.seeds[1]):
                if self._device.type != "cpu":
                    x, y = apply_to_collection((x, y), Tensor, to_device, self._device)
                if self._augments_on_device:
                    x = self._stages.augment(x)
                torch.default_generator.manual_seed(ticket.seeds[2])
                batch = self._stages.finish(x, y)
            yield list(batch)

    def _plan(self, epoch: int, behind: list[Stretch]) -> list[_Ticket]:
        batches = self._batches(epoch, behind, self._step)
        if batches and len(batches[-1]) < self._world:
            raise InputError("Too few samples are left in this epoch for so many processes. Finish it with fewer.")
        seeds = np.random.default_rng([self._seed, epoch, 1 + self._rank]).integers(2**62, size=(len(self), 3))
        own = zip(batches, seeds[len(self) - len(batches) :].tolist(), strict=True)
        return [_Ticket(rows[self._rank :: self._world], seeds) for rows, seeds in own]

    def _batches(self, epoch: int, behind: list[Stretch], step: int) -> list[Rows]:
        """Return the batches of `step` samples that are left of an epoch, once some stretches are `behind` it."""
        size = behind[0][0] if behind else step
        batches = self._shuffled_batches(epoch, size) if self._shuffle else self._cut(self.dataset, size)
        for next_size, count in [*behind, (step, 0)]:
            if next_size != size and batches:
                batches = self._cut(np.concatenate(batches), next_size)
            batches, size = batches[count:], next_size
        return batches

    def _cut(self, rows: Rows, size: int) -> list[Rows]:
        return np.split(rows, batch_ends(len(rows), size, self._smallest)[:-1])

    def _shuffled_batches(self, epoch: int, size: int) -> list[Rows]:
        rng = np.random.default_rng([self._seed, epoch])
        rows, lengths = rng.permutation(self.dataset), self._stages.lengths
        if lengths is None:
            return self._cut(rows, size)
        # Rows of like length waste less on padding. Sorting only a few batches at a time keeps them random.
        pool = np.arange(len(rows)) // (_BATCHES_SORTED_TOGETHER * size)
        batches = self._cut(rows[np.lexsort((lengths[rows], pool))], size)
        return [batches[place] for place in rng.permutation(len(batches))]

    def _loaded(self, tickets: list[_Ticket]) -> Iterator[Any]:
        if not self.num_workers:
            return map(self._job.__getitem__, tickets)
        if self._workers is None:
            self._workers = DataLoader(
                SharingArrays(self._job),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._tickets,
                collate_fn=unchanged,
                num_workers=self.num_workers,
                multiprocessing_context=start_method(),
                persistent_workers=True,
                pin_memory=self._device.type == "cuda",
                worker_init_fn=start_worker,
                generator=torch.Generator(),  # or it would draw from the model's stream
            )
            # Keeps the workers out of a garbage cycle, in which their queues would close before they are told to end.
            weakref.finalize(self, unchanged, self._workers)
        return naming_deaths(iter(self._workers))
