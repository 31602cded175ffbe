"""Which of a module's weights change. Only those are ever copied, averaged or stored."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_reg.core.regularizer import Change
from lightning_reg.nn import sharding
from lightning_reg.nn.modes import folded
from lightning_reg.nn.parts import twin_parameters
from lightning_reg.nn.weights import ModuleWeights, Weights, checksum

_STATISTICS = ("running_mean", "running_var")
_SMALL_PARAMETER_BYTES, _SPARE_BYTES = 4096, 65_536


class Changes:
    """Learns of trained weights from the optimizers before they step, and of all others from checksums.

    A checksum tells only afterwards that a weight was written to. So there are spare copies, in memory alone, of
    those most likely to start changing late: a twin of a trained net, buffers, and small parameters.

    Attributes:
        trained: For each parameter that has been trained, the places of its optimizers in the Trainer.
        statistics: The same for the running statistics of normalisation layers among those.
        changing: The names of both, and of whatever else has been seen to change.
    """

    def __init__(self, weights: ModuleWeights) -> None:
        self._weights = weights
        self.trained: dict[str, tuple[int, ...]] = {}
        self.statistics: dict[str, tuple[int, ...]] = {}
        self.changing: set[str] = set()
        self._folded: set[str] = set()  # written to only by folding, which undoes itself but for rounding
        self._seen: dict[str, tuple[nn.Module, Tensor, torch.Size]] | None = None
        self._checksums: dict[str, Any] = {}
        self._spares: Weights = {}
        self._optimized: list[tuple[int, int, torch.Size]] | None = None

    def optimizers_differ(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether they are about to train other parameters than at the last `update`. It is cheap."""
        return self._optimized != _signature(optimizers)

    def update(self, optimizers: Sequence[Optimizer]) -> Change | None:
        """Find the module's layers anew, and what the optimizers train."""
        weights, before = self._weights, self._seen
        weights.scan()
        tensors = {name: weights.registered(name) for name in weights.layers}
        self._seen = {name: (weights.layers[name], tensor, tensor.shape) for name, tensor in tensors.items()}
        known = self._seen if before is None else before
        fresh = {name for name in tensors if name not in known or self._is_replaced(name, known[name])}
        shapes = [
            {n: s for n, (_, t, s) in seen.items() if isinstance(t, nn.Parameter)} for seen in (known, self._seen)
        ]

        trained_before, changing_before = self.trained, self.changing
        self._optimized = _signature(optimizers)
        places: dict[int, tuple[int, ...]] = {}
        for place, identity, _ in self._optimized:
            places[identity] = (*places.get(identity, ()), place)
        self.trained = {name: own for name, own in trained_before.items() if name in tensors}
        self.trained |= {name: places[id(tensor)] for name, tensor in tensors.items() if id(tensor) in places}
        if before is None or fresh or self.trained != trained_before or shapes[0] != shapes[1]:
            self.statistics = self._find_statistics()
        else:
            self.changing = changing_before & tensors.keys()
            return None
        self.changing = (changing_before | self.trained.keys() | self.statistics.keys()) & tensors.keys()
        self.changing |= fresh & known.keys()
        starting = (self.changing - changing_before) & known.keys()
        earlier: dict[str, Tensor | None] = {n: self._spares.get(n, sharding.local(known[n][1])) for n in starting}
        self._stop_watching(self.changing | (self._checksums.keys() - tensors.keys()))
        return Change(fresh, earlier, shapes[0] != shapes[1])

    def _is_replaced(self, name: str, seen: tuple[nn.Module, Tensor, torch.Size]) -> bool:
        layer, tensor, shape = seen
        now = self._weights.registered(name)
        if name in self._weights.buffer_names and name not in self.statistics:
            return layer is not self._weights.layers[name]  # modules rebind their buffers, and let them grow
        is_rebound = name not in self._weights.buffer_names and tensor is not now
        return layer is not self._weights.layers[name] or is_rebound or shape != now.shape

    def _find_statistics(self) -> dict[str, tuple[int, ...]]:
        """Statistics follow their own layer's optimizers, or else those of the nearest other parameters."""
        parameters = [name for name in self._weights.layers if name not in self._weights.buffer_names]
        inside: dict[str, list[str]] = defaultdict(list)
        for name in parameters:
            for prefix in _prefixes(name):
                inside[prefix].append(name)
        found = {}
        for name in self._weights.buffer_names:
            if name.rpartition(".")[2] in _STATISTICS:
                own, *around = (inside[prefix] for prefix in _prefixes(name))
                nearest = next((names for names in around if len(names) > len(own)), [])
                if places := next((self.trained[other] for other in own + nearest if other in self.trained), ()):
                    found[name] = places
        return found

    def look_for_writes(self, world_size: int) -> Change | None:
        """Find what was changed by hand. Call it with the module unfolded, in every process together."""
        weights = self._weights
        still = weights.layers.keys() - self.changing - self._folded
        now = {name: checksum(weights.registered(name)) for name in still}
        written = {name for name in still if self._checksums.get(name, now[name]) != now[name]}
        if written:
            with folded(weights.module):
                self._folded |= {name for name in written if checksum(weights.registered(name)) != now[name]}
        written -= self._folded
        if world_size > 1:
            everyones: list[Any] = [None] * world_size
            torch.distributed.all_gather_object(everyones, written)
            written = set().union(*everyones)
        is_anything_new = bool(still - self._checksums.keys())
        self._checksums = now
        earlier = {name: self._spares.get(name) for name in written}
        self.changing = self.changing | written
        self._stop_watching(written | self._folded)
        if is_anything_new:
            self._make_spares()
        return Change(set(), earlier, False) if earlier else None

    def _make_spares(self) -> None:
        weights = self._weights
        trained = list(map(weights.registered, self.trained))
        twins = twin_parameters(weights.module, set(map(id, trained)))
        still = {name: weights.registered(name) for name in self._checksums}
        chosen = {name for name, tensor in still.items() if id(tensor) in twins}
        room = _SPARE_BYTES + sum(map(_size, trained))
        for name in sorted(still.keys() - chosen, key=lambda name: (_size(still[name]), name)):
            if name in weights.buffer_names or _size(still[name]) <= _SMALL_PARAMETER_BYTES:
                room -= _size(still[name])
                if room >= 0 and not still[name].is_meta:
                    chosen.add(name)
        self._spares |= weights.copy(chosen - self._spares.keys(), "cpu")

    def _stop_watching(self, names: set[str]) -> None:
        for name in names:
            self._checksums.pop(name, None)
            self._spares.pop(name, None)

    def release(self) -> None:
        """Let go of every tensor."""
        self._seen, self._spares, self._checksums = None, {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self.trained, "changing": sorted(self.changing), "folded": sorted(self._folded)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trained = {name: tuple(places) for name, places in state["trained"].items()}
        self.changing, self._folded = set(state["changing"]), set(state["folded"])


def _signature(optimizers: Sequence[Optimizer]) -> list[tuple[int, int, torch.Size]]:
    return [
        (place, id(parameter), parameter.size())
        for place, optimizer in enumerate(optimizers)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    ]


def _prefixes(name: str) -> list[str]:
    """Return the layer that holds a weight, then each one around it."""
    *path, _ = name.split(".")
    return [".".join(path[:depth]) for depth in range(len(path), -1, -1)]


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
