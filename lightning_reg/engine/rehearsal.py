"""Running a module's steps for our own purposes, and leaving no trace of it."""

import copy
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from lightning_reg.engine import internals
from lightning_reg.engine.packages import classes, package_of
from lightning_reg.engine.randomness import GENERATORS, borrowed_randomness
from lightning_reg.nn.overrides import Overrides

_DEEPEST, _LONGEST = 4, 1000
# A larger buffer is taken for a table that is only read, unless it has been seen to change.
_SMALL_BUFFER = 2**16
_LIGHTNINGS_OWN = frozenset(vars(LightningModule()))
_TORCHS_OWN = frozenset(vars(nn.Module()))
_PLAIN = (int, float, str, type(None))


def ignore(*args: Any, **kwargs: Any) -> None:
    pass


@contextmanager
def untraced(pl_module: Any, changing: set[int], log: Callable[..., None] = ignore) -> Iterator[None]:
    """Give the module stand-ins for its buffers, metrics, meters, lists, counters and loggers. Gradients flow.

    Args:
        changing: The ids of large buffers that a pass may write to.
    """
    with Overrides() as overrides:
        for layer in pl_module.modules():
            overrides.callback(_put_back, vars(layer), dict(vars(layer)))
            if layer._buffers:
                overrides.callback(_put_back, layer._buffers, dict(layer._buffers))
                _shield(layer._buffers, changing)
            if isinstance(layer, Metric):
                vars(layer).update({name: _copy_of_state(value) for name, value in layer.metric_state.items()})
            elif layer is not pl_module and not type(layer).__module__.startswith("torch."):
                own = {name: value for name, value in vars(layer).items() if name not in _TORCHS_OWN}
                vars(layer).update({n: copy.copy(v) for n, v in own.items() if type(v) in (list, deque, dict)})
        own = {name: value for name, value in vars(pl_module).items() if name not in _LIGHTNINGS_OWN}
        vars(pl_module).update({name: _stand_in(value, _DEEPEST) for name, value in own.items()}, log=log)
        for callback in pl_module.trainer.callbacks:
            overrides.set(callback, "log", ignore)
        internals.mute_loggers(pl_module.trainer, overrides)
        yield


@contextmanager
def rehearsal(pl_module: Any, changing: set[int], stage: str, log: Callable[..., None] = ignore) -> Iterator[None]:
    """As `untraced`, with fresh metrics, random draws that are given back, and optimizers that do not step.

    Args:
        stage: "train" or "validate", as the Trainer will say.
    """
    trainer = pl_module.trainer
    with borrowed_randomness(pl_module.device), untraced(pl_module, changing, log), Overrides() as overrides:
        overrides.set(trainer.state, "stage", package_of(trainer).trainer.states.RunningStage(stage))
        for layer in pl_module.modules():
            if isinstance(layer, Metric):
                layer.reset()
        for optimizer in (*trainer.optimizers, *internals.wrapped_optimizers(trainer)):
            overrides.set(optimizer, "step", _only_the_closure)
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            overrides.callback(_put_back, group, dict(group))
        for config in trainer.lr_scheduler_configs:
            overrides.set(config.scheduler, "step", ignore)
        for weight in pl_module.parameters():
            overrides.callback(_put_back_gradient, weight, weight.grad, weight.requires_grad)
            weight.grad = None
        vars(pl_module).update(manual_backward=ignore, clip_gradients=ignore)
        yield


def withhold_iterators(pl_module: Any) -> None:
    """Inside a rehearsal, have a step fail rather than use up a stream of the module's, which cannot be put back."""
    for name, value in vars(pl_module).items():
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            vars(pl_module)[name] = _withheld(name)


def _withheld(name: str) -> Iterator[Any]:
    raise RuntimeError(f"it draws from the iterator `{name}`")
    yield


def _put_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def _put_back_gradient(weight: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    weight.grad = gradient
    if weight.requires_grad != requires_grad:  # a step that toggles its optimizers was cut short
        weight.requires_grad = requires_grad


def _shield(buffers: dict[str, Any], changing: set[int]) -> None:
    for name, buffer in buffers.items():
        if buffer is None or nn.parameter.is_lazy(buffer):
            continue
        if buffer.numel() <= _SMALL_BUFFER or id(buffer) in changing:
            buffers[name] = buffer.clone()


def _copy_of_state(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)


def _only_the_closure(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return closure and closure()


def _is_left_alone(value: Any) -> bool:
    """Large or shared things, which a step uses and does not add to."""
    shared = (nn.Module, nn.Parameter, Optimizer, Dataset, DataLoader, *classes("Trainer", "LightningDataModule"))
    return isinstance(value, shared) or (callable(value) and not hasattr(value, "update"))


def _stand_in(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Metric | MetricCollection):
        return value.clone()
    if not depth or _is_left_alone(value):
        return value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | set):
        return value.copy()
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, list | deque | dict):
        twin: Any = copy.copy(value)
        if len(value) <= _LONGEST:
            for key in list(value) if isinstance(value, dict) else range(len(value)):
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
