"""Getting host values onto a device."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_ALIGNMENT = 8  # bytes, as the widest type needs


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host without making it wait for a GPU, which takes pinned memory."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def upload(device: torch.device, *values: ArrayLike | Tensor | None) -> list[Any]:
    """Return arrays as tensors on the device, which a GPU gets in one copy. Tensors and None are left as they are."""
    hosted = [_as_tensor(value) for value in values if not isinstance(value, Tensor | None)]
    is_packed = device.type == "cuda" and len(hosted) > 1
    sent = iter(_in_one_copy(hosted, device) if is_packed else [to_device(tensor, device) for tensor in hosted])
    return [value if isinstance(value, Tensor | None) else next(sent) for value in values]


@functools.lru_cache(maxsize=64)
def constant(device: torch.device, values: tuple[Any, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a few numbers that are the same for every batch, and so are uploaded once. Never write to it."""
    with torch.inference_mode(False):  # training may use what a validation was the first to ask for
        return to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)


def _as_tensor(values: Any) -> Tensor:
    array = np.asarray(values)
    # Apple's GPUs have no float64.
    return torch.from_numpy(array.astype(np.float32 if array.dtype == np.float64 else array.dtype, order="C"))


def _in_one_copy(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    pieces = [piece for t in tensors for piece in (t.numpy().tobytes(), bytes(-t.nbytes % _ALIGNMENT))]
    packed = torch.frombuffer(bytearray().join([*pieces, b"\0"]), dtype=torch.uint8)  # it cannot be empty
    parts = to_device(packed, device).split([*map(len, pieces), 1])[:-1:2]
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
