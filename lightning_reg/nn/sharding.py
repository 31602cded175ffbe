"""Treating FSDP2's sharded tensors and plain ones alike."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor would slow every start-up


def local(tensor: Any) -> Tensor:
    """Return this process's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor. Every process must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def gather(part: Tensor, like: Any) -> Tensor:
    """Join the processes' parts of a tensor that is sharded as `like` is."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    mesh = like.device_mesh
    part = part.to(mesh.device_type)
    return whole(DTensor.from_local(part, mesh, like.placements, shape=like.shape, stride=like.stride()))


def scatter(tensor: Tensor, like: Any) -> Tensor:
    """Return this process's part of a whole tensor, were it sharded as `like` is."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).to_local()


def sharded_modules(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if hasattr(part, "reshard")]


def shard(model: nn.Module, mesh: Any) -> None:
    """Shard a model with FSDP2, one group for each repeated block. A sharded model is left as it is."""
    from torch.distributed.fsdp import fully_shard

    def blocks(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if isinstance(parent, nn.Sequential | nn.ModuleList) and any(child.children()):
                yield from blocks(child) if isinstance(child, nn.ModuleList) else [child]
            else:
                yield from blocks(child)

    if sharded_modules(model):
        return
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()  # FSDP2 cannot shard channels-last weights
    for block in [*blocks(model), model]:
        fully_shard(block, mesh=mesh)
