"""Random state: saving it, borrowing it, and making it differ between processes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of every global generator, in types that `weights_only=True` loads."""
    name, keys, *rest = np.random.get_state()  # noqa: NPY002
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (name, list(map(int, keys)), *rest)}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def borrowed_randomness(device: torch.device) -> Iterator[None]:
    """Let extra work draw without changing what training draws next."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


class RankStream:
    """Gives each process its own masks and mixes for the length of a batch.

    Between batches the processes go back to their common stream, on which samplers rely to divide the data.
    """

    def __init__(self) -> None:
        self._common: torch.Tensor | None = None

    def enter(self, rank: int, device: torch.device) -> None:
        self.leave()
        seed = int(torch.randint(2**62, (), device="cpu")) + rank
        self._common = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def leave(self) -> None:
        if self._common is not None:
            torch.set_rng_state(self._common)
            self._common = None
