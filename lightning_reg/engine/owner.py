"""The only code that swaps, saves or restores a module's weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.callbacks.base import Regularizer
from lightning_reg.nn import sharding
from lightning_reg.nn.weights import ModuleWeights, Weights


class WeightOwner:
    """Moves a module between its live weights, which train, and its evaluated ones, which are scored."""

    def __init__(self, module: nn.Module, regularizers: Sequence[Regularizer]) -> None:
        self.weights = ModuleWeights(module)
        self._regularizers = regularizers
        self._live: Weights | None = None  # held only while the module shows other weights
        self._buffers_shown: Weights = {}
        self._delivered = False
        self._fingerprint_at_end: list[int] | None = None

    @property
    def source(self) -> str:
        """The name of what is evaluated now."""
        averager = self._averager()
        return "live" if averager is None else type(averager).__name__

    def show(self) -> None:
        """Put the evaluated weights into the module. Calling it again changes nothing."""
        if self._live is not None or self._delivered or not self._differs_from_live():
            return
        self._live = self.weights.copy()
        if averager := self._averager():
            self.weights.write(averager.average() or {})
        with torch.no_grad():
            for regularizer in self._regularizers:
                regularizer.refine(self._live)

    def hide(self) -> None:
        """Put the live weights back. Calling it again changes nothing."""
        if self._live is not None and not self._delivered:
            self.weights.write(self._live)
            self._live = None

    def begin_validation(self) -> None:
        self.end_validation()
        self.show()
        if self._live is not None:
            self._buffers_shown = self.weights.copy_buffers()

    def end_validation(self) -> None:
        """Hide, but keep what validation wrote into buffers, such as a tuned threshold."""
        if self._buffers_shown:
            self._keep_written_buffers()
            self._buffers_shown = {}
        self.hide()

    def _keep_written_buffers(self) -> None:
        for name, buffer in zip(self._buffers_shown, self.weights.tensors(self._buffers_shown), strict=True):
            if self._live is not None and not torch.equal(buffer, self._buffers_shown[name]):
                self._live[name] = buffer.clone()
                for average in filter(None, (regularizer.average() for regularizer in self._regularizers)):
                    average.get(name, self._live[name]).copy_(buffer)

    @contextmanager
    def shown(self) -> Iterator[None]:
        was_hidden = self._live is None
        self.show()
        try:
            yield
        finally:
            if was_hidden:
                self.hide()

    def snapshot(self) -> Weights:
        """Return a copy of the evaluated weights on the CPU."""
        with self.shown():
            return self.weights.copy("cpu")

    def share_buffers(self) -> None:
        """Give every process the first one's evaluated buffers, which are the ones that a checkpoint holds."""
        averager = self._averager()
        averaged = (averager and averager.average()) or {}
        names = self.weights.buffer_names
        for name, buffer in zip(names, self.weights.tensors(names), strict=True):
            torch.distributed.broadcast(buffer, src=0)
            if name in averaged:
                torch.distributed.broadcast(averaged[name], src=0)

    def deliver(self, best: Weights | None) -> None:
        """Leave the best weights in the module for good, or else the evaluated ones."""
        if self._delivered:
            return
        self.hide()
        if best is not None or self._differs_from_live():
            live = self.weights.copy("cpu")  # for a checkpoint that is saved after the fit, and then resumed
            if best is None:
                self.show()
            else:
                self.weights.write(best)
            self._live = live
        self._delivered = True

    def end(self) -> None:
        """The fit is over. What is held here describes the module only until someone changes it."""
        if self._live is not None or self._differs_from_live():
            self._fingerprint_at_end = self.weights.fingerprint()

    def _is_current(self) -> bool:
        return self._fingerprint_at_end is None or self._fingerprint_at_end == self.weights.fingerprint()

    def evaluated_state_dict(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return what `state_dict` gives for the evaluated weights."""
        if self._delivered or not self._differs_from_live() or not self._is_current():
            return state_dict()
        self._keep_written_buffers()
        with self.shown():
            state = state_dict()
            copies: dict[tuple[Any, ...], Tensor] = {}
            for key, value in state.items():
                if isinstance(value, Tensor):  # it shares the module's memory, which is about to change back
                    part = sharding.local(value)
                    identity = (part.data_ptr(), value.shape, value.stride(), value.dtype)
                    if identity not in copies:  # tied weights stay one tensor
                        copies[identity] = value.clone() if sharding.is_sharded(value) else value.to("cpu", copy=True)
                    state[key] = copies[identity]
            return state

    def live_for_checkpoint(self) -> Weights | None:
        """Return the live weights, unless they are the ones in the checkpoint's `state_dict`."""
        if not self._is_current():
            return None
        if self._live is not None:
            return self.weights.gather(self._live)
        if self._delivered or not self._differs_from_live():
            return None
        return self.weights.gather(self.weights.copy("cpu"))

    def _averager(self) -> Regularizer | None:
        return next((r for r in reversed(self._regularizers) if r.average() is not None), None)

    def _differs_from_live(self) -> bool:
        return self._averager() is not None or any(r.refines() for r in self._regularizers)
