"""Reading and writing the weights of a module."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.core.errors import InputError
from lightning_reg.nn import sharding

Weights = dict[str, Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROUNDED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLED = 64


def plain_name(name: str) -> str:
    """Return a parameter's or a submodule's name as it is without `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def checksum(tensor: Tensor) -> Any:
    """Return a value that changes when the tensor does, also through `.data`. It takes one pass and no memory."""
    if tensor.layout == torch.sparse_coo:
        return checksum(tensor._indices()), checksum(tensor._values())
    bare = sharding.local(tensor).detach()
    if bare.layout == torch.strided and not bare.is_quantized and not bare.is_meta:
        with suppress(Exception):  # a subclass for quantised weights may refuse any operation
            return tensor.shape, _sum_of_bits(bare)
    return tensor.shape, 0 if tensor.is_inference() else tensor._version


def _sum_of_bits(tensor: Tensor) -> int:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if tensor.is_contiguous() and tensor.nbytes % 8 == 0 and tensor.storage_offset() == 0 and tensor.numel() > 1:
        bits = tensor.view(-1).view(torch.int64)
    else:
        bits = tensor.view(_INTEGERS[tensor.itemsize])
    return int(bits.sum(dtype=bits.dtype))


def sample_of(tensor: Tensor) -> Tensor | None:
    """Return a few of a dense matrix's values, spread over it."""
    bare = sharding.local(tensor).detach()
    if type(bare) is not Tensor or bare.dtype not in _ROUNDED or bare.layout != torch.strided or bare.ndim < 2:
        return None
    step = bare.numel() // _SAMPLED | 1  # odd, so that it does not stay in one column
    return None if bare.is_meta else bare.reshape(-1)[::step].to("cpu", copy=True)


def differs_by_rounding(sample: Tensor, earlier: Tensor) -> bool:
    """Whether no more has happened than adding something and taking it away again can do."""
    if sample.shape != earlier.shape or not sample.numel():
        return False
    return bool((sample - earlier).abs().max() <= 4 * torch.finfo(sample.dtype).eps * earlier.abs().max())


class ModuleWeights:
    """The parameters and persistent buffers of a module by name: tied ones once, sharded ones by shard.

    It remembers where each tensor is registered, not the tensor, because modules rebind their buffers.

    Attributes:
        layers: For each name, the layer that holds it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.scan()

    def scan(self) -> None:
        """Find the weights anew. Those of lazy layers count once they have a shape."""
        self._sharded_modules = sharding.sharded_modules(self.module)
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        self.layers: dict[str, nn.Module] = {}
        self.buffer_names: set[str] = set()
        self.reshard()
        seen = set()
        for prefix, layer in self.module.named_modules():
            for registry in (layer._parameters, layer._buffers):
                for key, tensor in registry.items():
                    is_absent = tensor is None or nn.parameter.is_lazy(tensor)
                    if is_absent or id(tensor) in seen or key in layer._non_persistent_buffers_set:
                        continue
                    seen.add(id(tensor))
                    name = plain_name(f"{prefix}.{key}" if prefix else key)
                    self._places[name], self.layers[name] = (registry, key), layer
                    if registry is layer._buffers:
                        self.buffer_names.add(name)

    def reshard(self) -> None:
        # After a forward pass without a backward one, FSDP2 leaves temporary whole copies registered.
        for module in self._sharded_modules:
            module.reshard()

    def registered(self, name: str) -> Tensor:
        registry, key = self._places[name]
        return registry[key]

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

    def copy(self, names: Iterable[str], device: str | None = None) -> Weights:
        names = sorted(names)
        pairs = zip(names, self.tensors(names), strict=True)
        return {name: tensor.detach().to(device or tensor.device, copy=True) for name, tensor in pairs}

    @torch.no_grad()
    def write(self, weights: Mapping[str, Tensor]) -> None:
        """Set those of the weights that the module still has."""
        names = [name for name in weights if name in self._places]
        for name, tensor in zip(names, self.tensors(names), strict=True):
            if tensor.shape == weights[name].shape:
                tensor.copy_(weights[name])
            elif name in self.buffer_names:  # one that grows, such as a queue
                registry, key = self._places[name]
                registry[key] = weights[name].to(tensor, copy=True)
        torch.clear_autocast_cache()  # it holds the earlier values, in half precision

    def gather(self, weights: Mapping[str, Tensor]) -> Weights:
        """Return whole tensors on the CPU, for a checkpoint. Every process must call this together."""
        self.reshard()
        names = sorted(weights.keys() & self._places.keys())
        return {name: sharding.gather(weights[name], self.registered(name)).cpu() for name in names}

    def scatter(self, weights: Mapping[str, Tensor]) -> Weights:
        """Return this process's parts of the whole tensors from a checkpoint."""
        self.scan()
        if unknown := weights.keys() - self._places.keys():
            raise InputError(f"The checkpoint holds {min(unknown)!r}, which this module does not have.")
        return {name: sharding.scatter(tensor, self.registered(name)) for name, tensor in weights.items()}
