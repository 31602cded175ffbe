"""Resuming a run as if it had never stopped."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_reg.callbacks.resuming.epoch_means import EpochMeans
from lightning_reg.callbacks.resuming.loop_position import LoopPosition
from lightning_reg.core.files import check_intact, replacing
from lightning_reg.engine import internals
from lightning_reg.engine.loaders import dataset_generators
from lightning_reg.engine.packages import classes
from lightning_reg.engine.randomness import (
    generator_state,
    generators_in,
    random_state,
    set_generator_state,
    set_random_state,
)
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.nn import sharding
from lightning_reg.nn.overrides import Overrides


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes to the system's temporary folder and moves the file, which across disks is a copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        if zipfile.is_zipfile(path):  # a local file, in the form that torch has written since 1.6
            check_intact(Path(path))
        return super().load_checkpoint(path, *args, **options)


class ExactResume(Regularizer):
    """Makes `fit(ckpt_path=...)` continue bit for bit on the CPU, and makes saving a checkpoint atomic.

    It stores each process's random state, the place in the epoch, the logged metrics, and gradients that are
    partly accumulated.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._position = LoopPosition()
        self._overrides = Overrides()
        self._stored: dict[str, Any] | None = None
        self._random_at_end: dict[str, Any] | None = None
        self._means = EpochMeans()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if type(trainer.strategy.checkpoint_io) in classes("plugins.TorchCheckpointIO"):
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position = LoopPosition(trainer.current_epoch, epoch_ended=False)

    def after_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position.batches_done = trainer.fit_loop.batch_idx + 1
        self._position.validated = False
        self._means.carry_on(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position.validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._means.end_epoch(trainer)
        if internals.epoch_is_complete(trainer):  # not when `max_steps` or `max_time` cut it short
            self._position = LoopPosition(trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._random_at_end = random_state(trainer.strategy.root_device)  # for a checkpoint saved after the fit

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.global_step == 0 and not self._position.batches_done:
            return
        position = vars(self._position) | {"plateau_step_due": self._position.epoch > trainer.current_epoch}
        accumulating = not self._position.epoch_ended and internals.is_accumulating(trainer)
        own = {
            "random": self._random_at_end or random_state(trainer.strategy.root_device),
            "generators": [(type(g).__name__, generator_state(g)) for g in _own_generators(trainer)],
            "loaders": list(map(_order_state, _loaders_and_samplers(trainer))),
            "metrics": {name: value.cpu() for name, value in trainer.callback_metrics.items()},
            "means": {} if self._position.epoch_ended else self._means.state(trainer),
            "gradients": {
                index: sharding.local(weight.grad).cpu()
                for index, weight in enumerate(pl_module.parameters())
                if accumulating and weight.grad is not None
            },
        }
        processes = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(processes, own)
        checkpoint[self.state_key] = {"position": position, "processes": processes}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._stored = checkpoint.get(self.state_key) if trainer.state.fn == "fit" else None
        if self._stored:
            self._position = LoopPosition(**self._stored["position"])
            self._position.rewrite_counters(checkpoint["loops"]["fit_loop"])
            # The unbroken run had no second sanity check, and a validation step may write to buffers.
            self._overrides.set(trainer, "num_sanity_val_steps", 0)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._overrides.undo()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._overrides.undo()
        if not self._stored:
            return
        processes = self._stored["processes"]
        own = processes[trainer.global_rank % len(processes)]
        trainer.callback_metrics.update(own["metrics"])
        self._means = EpochMeans([process.get("means", {}) for process in processes], trainer.global_rank)
        self._position.reenter(trainer)
        for holder, state in zip(_loaders_and_samplers(trainer), own["loaders"], strict=False):
            _set_order_state(holder, state)
        for index, weight in enumerate(pl_module.parameters()):
            if index in own["gradients"] and len(processes) == trainer.world_size:
                weight.grad = torch.zeros_like(weight)
                sharding.local(weight.grad).copy_(own["gradients"][index])
        generators, states = _own_generators(trainer), own.get("generators", [])
        if [type(generator).__name__ for generator in generators] == [kind for kind, _ in states]:
            for generator, (_, state) in zip(generators, states, strict=True):
                set_generator_state(generator, state)
        set_random_state(own["random"], trainer.strategy.root_device)
        self._stored = None


def _own_generators(trainer: Trainer) -> list[Any]:
    return [*generators_in(trainer.lightning_module), *dataset_generators(trainer)]


def _loaders_and_samplers(trainer: Trainer) -> list[Any]:
    loaders = internals.training_loaders(trainer)
    return [holder for loader in loaders for holder in (loader, getattr(loader, "sampler", None))]


def _order_state(holder: Any) -> Tensor | int | None:
    """Return what a loader or a sampler draws its order from, where that is not the global generator."""
    if isinstance(holder, DistributedSampler):
        return holder.seed
    return holder.generator.get_state() if isinstance(getattr(holder, "generator", None), torch.Generator) else None


def _set_order_state(holder: Any, state: Tensor | int | None) -> None:
    if type(state) is not type(_order_state(holder)):
        return  # the loader is of another kind now
    if isinstance(state, int):
        holder.seed = state
    elif state is not None:
        holder.generator.set_state(state)
