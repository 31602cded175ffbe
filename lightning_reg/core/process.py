"""Settings for the processes that are ours: the command's and a study's workers. A user's program is left alone."""

import atexit
import ctypes
import gc
import io
import multiprocessing
import os
import platform
import signal
import sys
import threading
import time
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_SECONDS_BETWEEN_LOOKS = 0.5


def start_quickly() -> None:
    """Import Lightning without the collector, which would search its million objects again and again, and at exit."""
    if "lightning" in sys.modules:  # someone else's process
        return
    atexit.register(_leave_uncollected)  # ahead of the import, so that it runs last
    gc.disable()
    try:
        import_module("lightning")
    finally:
        gc.freeze()
        gc.enable()
    _keep_freed_memory()


def _leave_uncollected() -> None:
    """Triton would list all that is not collected as leaks, under our closing lines."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def print_any_script() -> None:
    """Windows gives redirected output a code page that lacks most scripts. An encoding that the user chose stays."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            keeps_encoding = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            stream.reconfigure(encoding=stream.encoding if keeps_encoding else "utf-8", errors="backslashreplace")


def start_worker() -> None:
    """Set up a process that runs a study's trials."""
    # Loader workers would otherwise be started in joblib's way, which torch's queues do not survive.
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the study ends its workers itself
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    start_quickly()


def _end_with(parent: int) -> None:
    """A study that is killed has no chance to end its workers."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


def _keep_freed_memory() -> None:
    """glibc gives each large activation back to the kernel, and faulting it in again takes a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
