"""Random state: saving it, borrowing it, and making it differ between processes."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST, _LONGEST = 5, 64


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


def seed_generators(seed: int) -> None:
    """Seed the CPU's global generators, without the environment variables that `seed_everything` leaves."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def generators_in(holder: Any) -> list[Any]:
    """Return the generators that a dataset, its transforms or a module's attributes hold."""
    found, seen, level = [], {id(holder)}, [holder]
    for _ in range(_DEEPEST):
        parts = {id(part): part for each in level for part in _parts_of(each) if id(part) not in seen}
        seen |= parts.keys()
        found += [part for part in parts.values() if isinstance(part, GENERATORS)]
        level = [part for part in parts.values() if not isinstance(part, GENERATORS)]
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def _parts_of(holder: Any) -> Iterable[Any]:
    if isinstance(holder, list | tuple | dict):
        parts = holder.values() if isinstance(holder, dict) else holder
        return parts if len(parts) <= _LONGEST else ()  # a longer one is the data itself
    if isinstance(holder, type | ModuleType):
        return ()
    return [part for name, part in getattr(holder, "__dict__", {}).items() if name not in ("_trainer", "trainer")]


def generator_state(generator: Any) -> Any:
    """Return it in types that `weights_only=True` loads."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)
    return json.dumps(state, default=np.ndarray.tolist)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(json.loads(state))


@contextmanager
def borrowed_randomness(device: torch.device, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Let extra work draw, also from these `generators`, without changing what training draws next."""
    state, own_states = random_state(device), list(map(generator_state, generators))
    try:
        yield
    finally:
        for generator, own in zip(generators, own_states, strict=True):
            set_generator_state(generator, own)
        set_random_state(state, device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Have torch draw from `seed`, on the host and on `device`, and leave the model's own streams as they were."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        with nullcontext() if device is None or device.type == "cpu" else _seeded_on(device, seed):
            yield
    finally:
        torch.set_rng_state(state)


@contextmanager
def _seeded_on(device: torch.device, seed: int) -> Iterator[None]:
    with torch.random.fork_rng([device], device_type=device.type):
        # `manual_seed` would reach only the current device.
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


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
