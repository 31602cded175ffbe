"""Settings for the processes that are ours: the command's and a study's workers. A user's program is left alone."""

import atexit
import ctypes
import gc
import platform
import sys
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def start_quickly() -> None:
    """Import Lightning without the collector, which would search its million objects again and again, and at exit."""
    if "lightning" in sys.modules:  # someone else's process
        return
    gc.disable()
    try:
        import_module("lightning")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """glibc gives each large activation back to the kernel, and faulting it in again takes a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
