"""Views between torch and NumPy, and output memory that is reused once nobody holds it."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from lightning_reg.augment.primitives.plans import Array

# The system allocator hands large blocks back to the kernel, and faulting them in again costs more than
# most transforms do. A few released blocks are kept here; the oldest falls out first.
_released: deque[Array] = deque(maxlen=6)
_POOLED_BYTES = range(2**18, 2**28)
_ALIGNMENT = 64


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Like `np.empty`. The memory is lent again only after every view and tensor of it is gone."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size not in _POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _take(size)
    # Behind a memoryview the lease, and not the block, is the base that all later views keep alive.
    lease = np.frombuffer(block.data, dtype)
    weakref.finalize(lease, _released.append, block)
    return lease.reshape(shape)


def _take(size: int) -> Array:
    # Single pops and appends are atomic, so two threads cannot receive the same block.
    for _ in range(len(_released)):
        try:
            block = _released.pop()
        except IndexError:
            break
        if len(block) == size:
            return block
        _released.appendleft(block)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]


def empty_like(batch: Tensor) -> Tensor:
    """Like `torch.empty_like`, from the same pool."""
    if batch.nbytes not in _POOLED_BYTES:
        return torch.empty_like(batch)
    strides = torch.empty_like(batch, device="meta").stride()
    flat = torch.from_numpy(empty((batch.nbytes,), np.uint8)).view(batch.dtype)
    return flat.as_strided(batch.shape, strides)


def pixels(images: Tensor) -> Array:
    """The batch as a contiguous N×H×W×C array. Channels-last memory is not copied."""
    view = images.numpy().transpose(0, 2, 3, 1)
    return view if view.flags.c_contiguous else copy_of_pixels(images)


def copy_of_pixels(images: Tensor) -> Array:
    view = images.numpy().transpose(0, 2, 3, 1)
    out = empty(view.shape, view.dtype)
    if images.is_contiguous():
        # NumPy would interleave the planes three bytes at a time.
        for channel in range(view.shape[3]):
            out[..., channel] = view[..., channel]
    else:
        out[...] = view
    return out


def lines(array: Array) -> Array:
    """An N×H×W×C array as N×H×(W·C), the form that the compiled loops take."""
    count, height, width, channels = array.shape
    return array.reshape(count, height, width * channels)


def as_batch(array: Array) -> Tensor:
    """An N×H×W×C array as a channels-last N×C×H×W tensor."""
    return torch.from_numpy(array.transpose(0, 3, 1, 2))


def raw(tensor: Tensor) -> Array:
    """A NumPy view that is good for copying only: NumPy has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
