"""Ending on a signal as on Ctrl-C, so that workers are stopped and partial files are removed."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_reg.core.errors import RunError


@contextmanager
def stopped_by_signals(advice: Callable[[], str] = str, names: Sequence[str] = ("SIGTERM", "SIGHUP")) -> Iterator[None]:
    """Turn Ctrl-C and these signals into a `RunError`. A program's own handlers are left alone."""
    received: list[int] = []

    def interrupt(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the clean-up short
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    ours = [number for number in numbers if is_main_thread and signal.getsignal(number) is signal.SIG_DFL]
    for number in ours:
        signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        raise RunError(f"Stopped. {advice()}".strip(), 128 + [*received, signal.SIGINT][0]) from None
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
