"""Running the module on batches outside Lightning's loops."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities import apply_to_collection
from torch import Tensor


def on_device(trainer: Trainer, batch: Any) -> Any:
    """Return a loader's batch as a step would receive it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def training_batches(trainer: Trainer, limit: int) -> Iterator[Any]:
    """Pass over the training data once more. This restarts persistent workers, so do it between epochs."""
    loaders = trainer.fit_loop._combined_loader
    assert loaders is not None
    for batch, _, _ in islice(CombinedLoader(loaders.iterables, loaders._mode), limit):
        yield on_device(trainer, batch)


def step_arguments(step: Any, batch: Any, batch_idx: int = 0) -> tuple[Any, ...]:
    return (batch, batch_idx) if is_param_in_hook_signature(step, "batch_idx", min_args=2) else (batch,)


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(batch, Tensor, found.append, allow_frozen=True)
    return found


def batch_size_of(batch: Any) -> int:
    """Return the length of the first tensor in a batch, or 1 if it is an object of the user's own."""
    found = tensors_in(batch)
    return len(found[0]) if found and found[0].ndim else 1


def copied(batch: Any, device: torch.device | str | None = None) -> Any:
    return apply_to_collection(batch, Tensor, lambda tensor: tensor.to(device, copy=True), allow_frozen=True)
