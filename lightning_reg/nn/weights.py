"""Reading and writing all the weights of a module."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.core.errors import InputError
from lightning_reg.nn import sharding

Weights = dict[str, Tensor]


def plain_name(name: str) -> str:
    """Return a parameter's or a submodule's name as it is without `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class ModuleWeights:
    """The parameters and persistent buffers of a module by name: tied ones once, sharded ones by shard.

    It remembers where each tensor is registered, not the tensor, because modules rebind their buffers.
    """

    def __init__(self, module: nn.Module) -> None:
        self._sharded_modules = sharding.sharded_modules(module)
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        self.buffer_names: list[str] = []
        self.reshard()
        seen = set()
        for prefix, owner in module.named_modules():
            for registry in (owner._parameters, owner._buffers):
                for key, tensor in registry.items():
                    if tensor is None or id(tensor) in seen or key in owner._non_persistent_buffers_set:
                        continue
                    seen.add(id(tensor))
                    name = plain_name(f"{prefix}.{key}" if prefix else key)
                    self._places[name] = (registry, key)
                    if registry is owner._buffers:
                        self.buffer_names.append(name)

    @property
    def names(self) -> list[str]:
        return list(self._places)

    @property
    def is_lazy(self) -> bool:
        """Whether some layer still waits for its first input to learn its shape."""
        return any(map(nn.parameter.is_lazy, self.tensors(self._places)))

    def reshard(self) -> None:
        # After a forward pass without a backward one, FSDP2 leaves temporary whole copies registered.
        for module in self._sharded_modules:
            module.reshard()

    def tensors(self, names: Iterable[str]) -> list[Tensor]:
        """Return the module's own tensors, not copies."""
        self.reshard()
        try:
            tensors = [registry[key] for registry, key in map(self._places.__getitem__, names)]
        except KeyError as key:
            raise InputError(
                f"The module lost a parameter {key} during the fit. Prune or reparametrise before it."
            ) from None
        return list(map(sharding.local, tensors)) if self._sharded_modules else tensors

    def copy(self, device: str | None = None) -> Weights:
        pairs = zip(self._places, self.tensors(self._places), strict=True)
        return {name: tensor.detach().to(device or tensor.device, copy=True) for name, tensor in pairs}

    def copy_buffers(self) -> Weights:
        return dict(zip(self.buffer_names, map(torch.clone, self.tensors(self.buffer_names)), strict=True))

    @torch.no_grad()
    def write(self, weights: Mapping[str, Tensor]) -> None:
        for (name, value), tensor in zip(weights.items(), self.tensors(weights), strict=True):
            if tensor.shape == value.shape:
                tensor.copy_(value)
            else:  # a buffer that grows, such as a queue
                registry, key = self._places[name]
                registry[key] = value.to(tensor, copy=True)

    def fingerprint(self) -> list[int]:
        """Return a value that changes when the weights do."""
        tensors = (tensor.detach().cpu().contiguous() for tensor in self.tensors(self._places))
        return [zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data) for tensor in tensors]

    def gather(self, weights: Mapping[str, Tensor]) -> Weights:
        """Return whole tensors on the CPU, for a checkpoint. Every process must call this together."""
        self.reshard()
        return {name: sharding.gather(part, self._registered(name)).cpu() for name, part in weights.items()}

    def scatter(self, weights: Mapping[str, Tensor]) -> Weights:
        """Return this process's parts of the whole tensors from a checkpoint."""
        self.reshard()
        if unknown := weights.keys() - self._places.keys():
            raise InputError(f"The checkpoint holds {min(unknown)!r}, which this module does not have.")
        return {name: sharding.scatter(tensor, self._registered(name)) for name, tensor in weights.items()}

    def _registered(self, name: str) -> Tensor:
        registry, key = self._places[name]
        return registry[key]
