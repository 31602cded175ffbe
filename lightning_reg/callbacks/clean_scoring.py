"""Scoring a user's module on extra batches, through its own `validation_step`, without leaving a trace."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from lightning_reg.callbacks.batches import step_arguments
from lightning_reg.nn.overrides import Overrides, evaluation_mode


@torch.no_grad()
def score_batches(trainer: Trainer, pl_module: LightningModule, batches: Iterable[Any]) -> dict[str, float]:
    """Return what validation would log for these batches, by name."""
    values: dict[str, list[tuple[Any, int]]] = defaultdict(list)
    metrics: dict[str, Metric] = {}
    size = 1

    def record(name: str, value: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        if isinstance(value, Metric):
            metrics[name] = value
        else:
            values[name].append((value, batch_size or size))

    with _state_restored(pl_module), evaluation_mode(pl_module), Overrides() as overrides:
        overrides.set(pl_module, "log", record)
        for batch_idx, batch in enumerate(batches):
            size = extract_batch_size(batch)
            with trainer.precision_plugin.val_step_context():
                pl_module.validation_step(*step_arguments(pl_module.validation_step, batch, batch_idx))
        scores = {
            name: sum(float(v) * n for v, n in pairs) / sum(n for _, n in pairs) for name, pairs in values.items()
        }
        scores |= {name: float(metric.compute()) for name, metric in metrics.items()}
    device = trainer.strategy.root_device
    return {name: float(trainer.strategy.reduce(torch.tensor(scores[name], device=device))) for name in sorted(scores)}


@contextmanager
def _state_restored(pl_module: LightningModule) -> Iterator[None]:
    """Undo what a step adds to metrics, and to lists and counters on the module."""
    with Overrides() as overrides:
        for name, value in list(vars(pl_module).items()):
            if name not in vars(_BLANK) and isinstance(value, list | dict | int | float | Tensor):
                overrides.set(pl_module, name, _detached_copy(value))
        for metric in (layer for layer in pl_module.modules() if isinstance(layer, Metric)):
            for name in (*metric.metric_state, "_update_count", "_computed", "_forward_cache"):
                overrides.set(metric, name, copy.copy(getattr(metric, name)))
            metric.reset()
        yield


def _detached_copy(value: Any) -> Any:
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        duplicate.update({key: _detached_copy(item) for key, item in value.items()})
        return duplicate
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if isinstance(value, list) else value


_BLANK = LightningModule()
