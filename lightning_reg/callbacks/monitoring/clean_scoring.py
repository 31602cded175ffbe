"""Scoring a user's module on extra batches, through its own `validation_step`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torchmetrics import Metric

from lightning_reg.engine.batches import batch_size_of, step_arguments
from lightning_reg.engine.rehearsal import rehearsal
from lightning_reg.nn.overrides import evaluation_mode


@torch.no_grad()
def score_batches(trainer: Trainer, pl_module: LightningModule, batches: Iterable[Any]) -> dict[str, float]:
    """Return what the validation steps would log for these batches, by name."""
    values: dict[str, list[tuple[Any, int]]] = defaultdict(list)
    metrics: dict[str, Metric] = {}
    size = 1

    def record(name: str, value: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        if isinstance(value, Metric):
            metrics[name] = value
        else:
            values[name].append((value, batch_size or size))

    first_loader = (
        {"dataloader_idx": 0} if is_param_in_hook_signature(pl_module.validation_step, "dataloader_idx", True) else {}
    )
    with rehearsal(pl_module, RunningStage.VALIDATING, record), evaluation_mode(pl_module):
        pl_module.on_validation_epoch_start()
        for batch_idx, batch in enumerate(batches):
            size = batch_size_of(batch)
            pl_module.on_validation_batch_start(batch, batch_idx, **first_loader)
            with trainer.precision_plugin.val_step_context():
                pl_module.validation_step(*step_arguments(pl_module.validation_step, batch, batch_idx), **first_loader)
        scores = {
            name: sum(float(v) * n for v, n in pairs) / sum(n for _, n in pairs) for name, pairs in values.items()
        }
        scores |= {name: float(metric.compute()) for name, metric in metrics.items()}
    device = trainer.strategy.root_device
    return {name: float(trainer.strategy.reduce(torch.tensor(scores[name], device=device))) for name in sorted(scores)}
