"""Where a study's trials run, and how many run side by side."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import joblib
from filelock import FileLock, Timeout
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_reg.recipe.recipe import Recipe

_MOST_PROCESSES = 8  # each holds torch and the data
_SECONDS_FOR_A_PLACE = 0.01

_last_place = 0  # of this process, which keeps memory on each GPU that it has used


class Devices:
    """There is a place for each of `jobs` trials. The places are dealt out among the GPUs of `trainer.devices`."""

    def __init__(self, recipe: Recipe, jobs: int | None) -> None:
        accelerator = recipe.get("trainer.accelerator", "auto")
        self.gpus = _gpus(recipe) if accelerator in ("auto", "gpu", "cuda") and CUDAAccelerator.is_available() else []
        is_apples = accelerator in ("auto", "gpu", "mps") and MPSAccelerator.is_available()
        self.jobs = jobs or len(self.gpus) or (1 if is_apples else min(_MOST_PROCESSES, joblib.cpu_count()))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the record of which places are taken, for all of this machine's workers to see."""
        with tempfile.TemporaryDirectory(prefix="lightning-reg-", ignore_cleanup_errors=True) as self._locks:
            yield

    @contextmanager
    def free_gpu(self) -> Iterator[int | None]:
        """Take a place that no trial has, and yield the number of its GPU."""
        global _last_place
        if not self.gpus:
            yield None
            return
        for place in cycle([_last_place % self.jobs, *range(self.jobs)]):
            try:
                taken = FileLock(Path(self._locks, str(place))).acquire(_SECONDS_FOR_A_PLACE)
            except Timeout:
                continue
            _last_place = place
            with taken:
                yield self.gpus[place % len(self.gpus)]
            return


def _gpus(recipe: Recipe) -> list[int]:
    devices = recipe.get("trainer.devices", "auto")
    try:
        gpus = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise recipe.error("trainer.devices", " ".join(str(error).split())) from None
    if not gpus:
        raise recipe.error("trainer.devices", f"should name at least one GPU, got {devices!r}.")
    return gpus
