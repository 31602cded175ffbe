"""Holding a cluster's warning back until the step is over.

Lightning saves inside its signal handler, wherever the step happens to be. That would store half an update, and
swap the weights under a backward pass.
"""

import signal
import threading
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_reg.core.cluster import in_job
from lightning_reg.engine import internals


class HeldSignals:
    """Lightning puts the earlier handlers back when a fit ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._received = 0

    def hold_requeue_signal(self, trainer: Trainer) -> None:
        if in_job():
            number = getattr(internals.cluster_environment(trainer), "requeue_signal", signal.SIGUSR1)
            self.hold(number, signal.getsignal(number))

    def hold(self, number: int, handler: Any) -> None:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._handlers[number] = handler
            signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self._received = number

    def pass_on(self, trainer: Trainer) -> None:
        """Call the handler of a signal that any process got. Every process must call this together."""
        number = self._received
        if self._handlers and trainer.world_size > 1:
            numbers = torch.full((), number, device=trainer.strategy.root_device)
            number = int(trainer.strategy.reduce(numbers, reduce_op="max"))
        if number:
            self._received = 0
            self._handlers[number](number, None)
