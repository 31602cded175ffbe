"""BatchNorm as a source of noise."""

from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_reg.callbacks.layer_rule import LayerRule
from lightning_reg.core.arguments import AtLeastTwo, checked
from lightning_reg.core.errors import InputError
from lightning_reg.nn.batch_norm import BatchNorm, in_ghost_batches
from lightning_reg.nn.overrides import Overrides


class GhostBatchNorm(LayerRule):
    """Has every BatchNorm layer take its training statistics from `size` samples at a time."""

    entry = "ghost_batch_norm"

    @checked
    def __init__(self, size: AtLeastTwo = 32) -> None:
        self.size = size

    def apply(self, module: nn.Module, frozen: set[nn.Module], overrides: Overrides) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, BatchNorm) and layer not in frozen]
        if not layers:
            raise InputError("GhostBatchNorm found no BatchNorm layer in a net that trains.")
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in layers):
            raise InputError("GhostBatchNorm makes the groups smaller and SyncBatchNorm makes them larger. Use one.")
        for layer in layers:
            overrides.set(layer, "forward", partial(in_ghost_batches, layer, layer.forward, self.size))

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        batch_size = getattr(getattr(loader, "batch_sampler", None) or loader, "batch_size", None)
        if batch_size is not None and batch_size <= self.size + 1:
            raise InputError(f"GhostBatchNorm(size={self.size}) cannot split batches of {batch_size}. Lower `size`.")

    def logged(self) -> dict[str, Any]:
        return {"ghost_batch_size": float(self.size)}
