"""Loops that Numba compiles on first use, and keeps on disk.

Numba's habits shape them. The length of a tuple is a constant to it, so `len(channels)` unrolls the loop
over a pixel. It checks signed indices for being negative, which stops vectorisation, so loops count from 0
or cast to unsigned. It widens numbers to 64 bits unless told otherwise, hence the other casts.
"""

from collections.abc import Callable
from typing import Any

import numba

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable folder for the cache
        return numba.njit(**_OPTIONS)(function)
