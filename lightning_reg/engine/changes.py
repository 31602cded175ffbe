"""Which of a module's weights change. Only those are ever copied, averaged or stored."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_reg.core.regularizer import Change
from lightning_reg.nn import sharding
from lightning_reg.nn.parts import twin_parameters
from lightning_reg.nn.weights import ModuleWeights, Weights, checksum, differs_by_rounding, sample_of

_STATISTICS = ("running_mean", "running_var")
_SMALL_PARAMETER_BYTES, _SPARE_BYTES = 4096, 65_536

Places = dict[str, tuple[int, ...]]


class _Seen(NamedTuple):
    layer: nn.Module
    tensor: Tensor
    shape: torch.Size


class Changes:
    """Learns of trained weights from the optimizers before they step, and of all others from checksums.

    A checksum tells only afterwards that a weight was written to. So there are spare copies, in memory alone, of
    those most likely to start changing late: a twin of a trained net, buffers, and small parameters.

    Attributes:
        optimized: For each parameter that an optimizer has been ready to train, the places of those in the Trainer.
        trained: Those of them that have had a gradient, unlike a net that only runs under `no_grad`.
        statistics: The same for the running statistics of normalisation layers among the optimized ones.
        changing: The names of the trained, the statistics, and whatever else has been seen to change.
    """

    def __init__(self, weights: ModuleWeights) -> None:
        self._weights = weights
        self.optimized: Places = {}
        self.trained: Places = {}
        self.statistics: Places = {}
        self.changing: set[str] = set()
        self._folded: set[str] = set()
        self._twins: set[str] = set()
        self._samples: dict[str, Tensor | None] = {}
        self._fresh: set[str] = set()  # new parameters, until their first gradient
        self._seen: dict[str, _Seen] | None = None
        self._checksums: dict[str, Any] = {}
        self._spares: Weights = {}
        self._has_spares = False
        self.waits_for_gradients = True
        self._signature: list[tuple[int, int, torch.Size]] | None = None
        self._without_gradient: list[Tensor] = []

    def optimizers_differ(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether they are about to train other parameters than at the last `update`. It is cheap."""
        return self._signature != _signature(optimizers) or any(p.grad is not None for p in self._without_gradient)

    def update(self, optimizers: Sequence[Optimizer]) -> Change | None:
        """Find the module's layers anew, and what the optimizers train."""
        weights, is_first = self._weights, self._seen is None
        weights.scan()
        now = {n: _Seen(layer, t := weights.registered(n), t.shape) for n, layer in weights.layers.items()}
        before, self._seen = now if self._seen is None else self._seen, now
        fresh = {name for name in now if name not in before or self._is_replaced(name, before[name])}
        is_reshaped = _parameter_shapes(now) != _parameter_shapes(before)
        optimized, trained, changing = self.optimized, self.trained, self.changing
        self._follow(optimizers, {name: seen.tensor for name, seen in now.items()})
        self.changing = changing & now.keys()
        if not (is_first or fresh or is_reshaped or (optimized, trained) != (self.optimized, self.trained)):
            return None
        self.statistics = self._find_statistics()
        self.changing |= self.trained.keys() | self.statistics.keys() | (fresh & before.keys())
        starting = (self.changing - changing) & before.keys()
        earlier: dict[str, Tensor | None] = {name: sharding.local(before[name].tensor) for name in starting}
        self._stop_watching(self.changing | (self._checksums.keys() - now.keys()))
        self._has_spares = False
        fresh |= self._fresh & self.trained.keys()
        self._fresh = (self._fresh | fresh) - self.trained.keys()
        return Change(fresh, earlier, is_reshaped)

    def _follow(self, optimizers: Sequence[Optimizer], tensors: dict[str, Tensor]) -> None:
        self._signature = _signature(optimizers)
        places: dict[int, tuple[int, ...]] = {}
        for place, identity, _ in self._signature:
            places[identity] = (*places.get(identity, ()), place)
        self.optimized = {name: own for name, own in self.optimized.items() if name in tensors}
        self.optimized |= {name: places[id(tensor)] for name, tensor in tensors.items() if id(tensor) in places}
        self.trained = {
            name: own
            for name, own in self.optimized.items()
            if name in self.trained or tensors[name].grad is not None or not self.waits_for_gradients
        }
        self._without_gradient = [tensors[name] for name in self.optimized if name not in self.trained]

    def _is_replaced(self, name: str, seen: _Seen) -> bool:
        layer, tensor, shape = seen
        now = self._weights.registered(name)
        if name in self._weights.buffer_names and name not in self.statistics:
            return layer is not self._weights.layers[name]  # modules rebind their buffers, and let them grow
        is_rebound = name not in self._weights.buffer_names and tensor is not now
        return layer is not self._weights.layers[name] or is_rebound or shape != now.shape

    def _find_statistics(self) -> Places:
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
                if places := next((self.optimized[other] for other in own + nearest if other in self.optimized), ()):
                    found[name] = places
        return found

    def look_for_writes(self, world_size: int) -> Change | None:
        """Find what was changed by hand. Call it with the module unfolded, in every process together."""
        weights = self._weights
        still = weights.layers.keys() - self.changing
        now = {name: checksum(weights.registered(name)) for name in still}
        written = set()
        for name in still:
            if self._checksums.get(name) != now[name]:
                sample = sample_of(weights.registered(name))
                if name in self._checksums and not self._was_only_folded(name, sample):
                    written.add(name)
                self._samples[name] = sample
        if world_size > 1:
            everyones: list[Any] = [None] * world_size
            torch.distributed.all_gather_object(everyones, written)
            written = set().union(*everyones)
        self._checksums = now
        earlier = {name: self._spares.get(name) for name in written}
        self.changing = self.changing | written
        self._stop_watching(written)
        if not self._has_spares:
            self._make_spares()
        return Change(set(), earlier, False) if earlier else None

    def _was_only_folded(self, name: str, sample: Tensor | None) -> bool:
        """Folding an adapter into a weight and out again leaves rounding errors: at first all over it, later few."""
        earlier = self._samples[name]
        if sample is None or earlier is None or name in self._twins or not differs_by_rounding(sample, earlier):
            return False
        if not torch.equal(sample, earlier):
            self._folded.add(name)
        return name in self._folded

    def _make_spares(self) -> None:
        weights = self._weights
        trained = list(map(weights.registered, self.trained))
        twins = twin_parameters(weights.module, set(map(id, trained)))
        still = {name: weights.registered(name) for name in self._checksums}
        self._twins = {name for name, tensor in still.items() if id(tensor) in twins}
        chosen = set(self._twins)
        room = _SPARE_BYTES + sum(map(_size, trained))
        for name in sorted(still.keys() - chosen, key=lambda name: (_size(still[name]), name)):
            if name in weights.buffer_names or _size(still[name]) <= _SMALL_PARAMETER_BYTES:
                room -= _size(still[name])
                if room >= 0 and not still[name].is_meta:
                    chosen.add(name)
        self._spares |= weights.copy(chosen - self._spares.keys(), "cpu")
        self._has_spares = True

    def may_change(self) -> set[str]:
        """Return the weights that change, and those likely to start."""
        return self.changing | self._spares.keys()

    def _stop_watching(self, names: set[str]) -> None:
        for name in names:
            self._checksums.pop(name, None)
            self._spares.pop(name, None)
            self._samples.pop(name, None)

    def release(self) -> None:
        """Let go of every tensor."""
        self._seen, self._without_gradient = None, []
        self._stop_watching(set(self._checksums))

    def state_dict(self) -> dict[str, Any]:
        names = {"changing": sorted(self.changing), "folded": sorted(self._folded)}
        return {"optimized": self.optimized, "trained": self.trained} | names

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimized, self.trained = (
            {n: tuple(p) for n, p in state[key].items()} for key in ("optimized", "trained")
        )
        self.changing, self._folded = set(state["changing"]), set(state["folded"])


def _parameter_shapes(seen: dict[str, _Seen]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in seen.items() if isinstance(each.tensor, nn.Parameter)}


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
