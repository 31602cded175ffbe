"""Running as a SLURM job, which may be stopped, queued again, and started with the same command."""

import hashlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import InputError, RunError
from lightning_reg.core.folder import JOB_FILE, read_json, write_json


class Preempted(BaseException):
    """The scheduler is about to end the job. Like Ctrl-C, it is not an `Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def preempt(number: int, frame: Any = None) -> None:
    raise Preempted(number)


class Job:
    """One command of the job at hand. The folder that it makes is marked, so that a later attempt finds it.

    Outside a job it finds and marks nothing.
    """

    def __init__(self, settings: Any) -> None:
        self._mark = {
            "job": f"{os.environ.get('SLURM_CLUSTER_NAME', '')}:{os.environ.get('SLURM_JOB_ID')}",
            "attempt": os.environ.get("SLURM_RESTART_COUNT", "0"),
            "settings": hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest(),
        }

    def earlier_folder(self, out: str | Path | None) -> Path | None:
        """Return `out`, or the first folder under `runs/` with these settings, if an earlier attempt made it."""
        if not in_job():
            return None
        for file in [Path(out).expanduser() / JOB_FILE] if out else sorted(Path("runs").glob(f"*/{JOB_FILE}")):
            with suppress(OSError, InputError):  # another run's folder is not ours to complain about
                mark = read_json(file)
                is_same_command = out or mark["settings"] == self._mark["settings"]
                if mark["job"] == self._mark["job"] and mark["attempt"] != self._mark["attempt"] and is_same_command:
                    return file.parent
        return None

    def mark(self, folder: Path, has_ended: bool = False) -> None:
        if in_job():
            write_json(folder / JOB_FILE, self._mark | ({"attempt": None} if has_ended else {}))

    @contextmanager
    def working_in(self, folder: Path) -> Iterator[None]:
        """End the attempt if the scheduler stops it, so that the same command goes on even within this job."""
        try:
            yield
        except (Preempted, RunError) as error:
            if isinstance(error, Preempted) or error.exit_code == 128 + signal.SIGTERM:
                self.mark(folder, has_ended=True)
            raise


class _TimeWarning:
    """SIGUSR1, which SLURM sends ahead of the time limit. It is held back wherever stopping would do harm."""

    is_ours = has_come = False

    def hold(self) -> None:
        """A program's own handler is left alone."""
        if in_job() and threading.current_thread() is threading.main_thread():
            self.is_ours = self.is_ours or signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
            if self.is_ours:
                signal.signal(signal.SIGUSR1, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self.has_come = True

    def heed(self, install: Callable[[int, Any], Any] = signal.signal) -> None:
        """Raise `Preempted` for it from now on, also if it has come already."""
        if self.is_ours:
            install(signal.SIGUSR1, preempt)
            if self.has_come:
                self.has_come = False
                signal.raise_signal(signal.SIGUSR1)

    def release(self) -> None:
        if self.is_ours:
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            self.is_ours = self.has_come = False


time_warning = _TimeWarning()


def is_first_process() -> bool:
    return os.environ.get("SLURM_PROCID", "0") == os.environ.get("LOCAL_RANK", "0") == "0"


@contextmanager
def requeued_on_warning(advice: Callable[[], str]) -> Iterator[None]:
    """Ask for the job to be queued again if `Preempted` is raised inside. The warning is held until it is heeded."""
    time_warning.hold()
    try:
        yield
    except Preempted as stop:
        if is_first_process():  # the others leave quietly: a failure would have it killed before it has asked
            outcome = _requeue(advice) if stop.number == signal.SIGUSR1 else advice()
            raise RunError(f"Stopped. {outcome}".strip(), 128 + stop.number) from None
    finally:
        time_warning.release()


def _requeue(advice: Callable[[], str]) -> str:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # one task's own number stands for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"The job could not be queued again ({str(error).rstrip('.')}). {advice()}"
    return f"Job {job} is queued again, and will go on from here."


@contextmanager
def children_deaf_to_the_warning() -> Iterator[None]:
    """Processes that are started inside inherit a mask that keeps it from them."""
    if not in_job():
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def leave_signals_to_parent() -> None:
    """SLURM signals all of a job's processes. A loader's worker that died of it would keep its run from saving."""
    if in_job():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
        threading.Thread(target=_end_when_told_by, args=(os.getppid(),), daemon=True).start()


def _end_when_told_by(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
