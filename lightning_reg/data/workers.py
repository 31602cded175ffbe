"""The processes that load batches. Linux forks them; macOS and Windows start them afresh and send them their work."""

import io
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from lightning_reg.core.cluster import leave_signals_to_parent

_MOST_FORKED, _MOST_SPAWNED = 16, 4  # a spawned one imports torch again, and holds a copy of it
_SMALLEST_SHARED = 1024  # bytes
_ALIGNMENT = 64
_SECONDS_TO_DIE = 2


def start_method() -> str:
    """Python's default on Linux is a fork server, which like spawning needs a guarded script and picklable data."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return "fork" if sys.platform == "linux" and method != "spawn" else method


def are_spawned() -> bool:
    return start_method() != "fork"


def default_count(processes: int) -> int:
    """Return the workers for each of this machine's training processes."""
    return min(_MOST_SPAWNED if are_spawned() else _MOST_FORKED, joblib.cpu_count() // processes)


def start_worker(number: int) -> None:
    leave_signals_to_parent()
    if cv2 := sys.modules.get("cv2"):  # torch limits only its own threads in a worker
        cv2.setNumThreads(0)


def naming_deaths(batches: Any) -> Iterator[Any]:
    """A batch comes over a socket of its worker's, which breaks a moment before torch can see that the worker died."""
    try:
        yield from batches
    except (OSError, EOFError) as error:
        if connection.wait([worker.sentinel for worker in batches._workers], timeout=_SECONDS_TO_DIE):
            raise RuntimeError("A DataLoader worker exited unexpectedly, perhaps for lack of memory.") from error
        raise


class SharingArrays:
    """Stands for a dataset. Workers that are sent it get one copy of its arrays between them, in shared memory."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._shared: tuple[Tensor, list[slice]] | None = None

    def __getitem__(self, key: Any) -> Any:
        return self._dataset[key]

    def __reduce__(self) -> tuple[Any, ...]:
        arrays: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _SMALLEST_SHARED:
                arrays.append(buffer.raw())
            return not is_large

        ForkingPickler(rest := io.BytesIO(), 5, True, stays_inside).dump(self._dataset)  # type: ignore[call-arg]
        self._shared = self._shared or _in_shared_memory(arrays)
        return _received, (rest.getvalue(), *self._shared)


def _in_shared_memory(arrays: list[memoryview]) -> tuple[Tensor, list[slice]]:
    starts = np.cumsum([0, *(len(array) + -len(array) % _ALIGNMENT for array in arrays)]).tolist()
    places = [slice(start, start + len(array)) for start, array in zip(starts, arrays, strict=False)]
    memory = torch.empty(starts[-1], dtype=torch.uint8).share_memory_()
    for place, array in zip(places, arrays, strict=True):
        memory.numpy()[place] = array
    return memory, places


def _received(rest: bytes, memory: Tensor, places: list[slice]) -> Any:
    return pickle.loads(rest, buffers=map(memory.numpy().__getitem__, places))
