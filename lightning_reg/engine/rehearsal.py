"""Running a module's steps for our own purposes, and leaving no trace of it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from lightning_reg.engine.randomness import borrowed_randomness
from lightning_reg.nn.overrides import Overrides

# Large or shared things, which a step uses and does not add to.
_LEFT_ALONE = (nn.Module, nn.Parameter, Optimizer, Dataset, DataLoader, Trainer, LightningDataModule)
_DEEPEST, _LONGEST = 4, 1000
_LIGHTNINGS_OWN = frozenset(vars(LightningModule()))


def ignore(*args: Any, **kwargs: Any) -> None:
    pass


@contextmanager
def rehearsal(pl_module: LightningModule, stage: RunningStage, log: Callable[..., None] = ignore) -> Iterator[None]:
    """Give the module stand-ins for its metrics, meters, lists and counters, and optimizers that do not step.

    Parameters and buffers are the caller's to look after.
    """
    trainer = pl_module.trainer
    attributes = dict(vars(pl_module))
    with borrowed_randomness(pl_module.device), Overrides() as overrides:
        overrides.set(trainer.state, "stage", stage)
        for metric in (layer for layer in pl_module.modules() if isinstance(layer, Metric)):
            for name in (*metric.metric_state, "_update_count", "_computed", "_forward_cache"):
                overrides.set(metric, name, copy.copy(getattr(metric, name)))
            metric.reset()
        for optimizer in (*trainer.optimizers, *trainer.strategy._lightning_optimizers):
            overrides.set(optimizer, "step", _only_the_closure)
        for config in trainer.lr_scheduler_configs:
            overrides.set(config.scheduler, "step", ignore)
        for weight in pl_module.parameters():
            overrides.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        stand_ins = {
            name: _stand_in(value, _DEEPEST) for name, value in attributes.items() if name not in _LIGHTNINGS_OWN
        }
        vars(pl_module).update(stand_ins, log=log, manual_backward=ignore, clip_gradients=ignore)
        try:
            yield
        finally:
            vars(pl_module).clear()
            vars(pl_module).update(attributes)


def _only_the_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return closure and closure()


def _stand_in(value: Any, depth: int) -> Any:
    if isinstance(value, Metric | MetricCollection):
        return value.clone()
    if isinstance(value, _LEFT_ALONE) or (callable(value) and not hasattr(value, "update")) or not depth:
        return value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | set):
        return value.copy()
    if isinstance(value, list | deque | dict):
        twin: Any = copy.copy(value)
        for key in (list(value) if isinstance(value, dict) else range(len(value))) if len(value) <= _LONGEST else ():
            twin[key] = _stand_in(value[key], depth - 1)
        return twin
    if type(value) is tuple:
        return tuple(_stand_in(item, depth - 1) for item in value)
    if (
        getattr(value, "__dict__", None)
        and type(value).__reduce_ex__ is object.__reduce_ex__
        and not hasattr(value, "__del__")
    ):
        try:
            twin = object.__new__(type(value))
        except TypeError:  # it wraps something that is not Python's
            return value
        vars(twin).update({name: _stand_in(item, depth - 1) for name, item in vars(value).items()})
        return twin
    return value
