"""Writing files so that a crash leaves the earlier ones whole, and so that two commands never write the same."""

import hashlib
import os
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_reg.core.errors import InputError

LOCK_FILE = ".lock"
_SECONDS_FOR_A_LOCK = 0.2
_SECONDS_FOR_A_READER = 5.0


@contextmanager
def replacing(path: Path, patience: float = _SECONDS_FOR_A_READER) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete."""
    # In the same folder, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(partial, path, patience)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides it behind an error of its own
        if isinstance(cause, OSError) and cause.errno and cause.filename in (None, str(partial)):
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def move(source: Path, target: Path, patience: float = _SECONDS_FOR_A_READER) -> None:
    """Windows refuses while another program has either open, as a virus scanner or a backup has for a moment."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.05)
    source.replace(target)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_table(path: Path, text: str) -> Path:
    """Return the file that was written: one beside `path` while a spreadsheet has that open, and so locks it."""
    try:
        with replacing(path, patience=0) as file:
            file.write(text.encode(errors="backslashreplace"))
    except PermissionError:
        if not path.exists():
            raise
        return write_table(path.with_suffix(f".newer{path.suffix}"), text)
    for outdated in path.parent.glob(f"{path.stem}.newer*{path.suffix}"):
        if set(outdated.suffixes[:-1]) == {".newer"}:
            with suppress(OSError):
                outdated.unlink()
    return path


def check_intact(checkpoint: Path) -> None:
    """torch stores a checksum with each tensor, but loads it unchecked."""
    with checkpoint.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{str(checkpoint)!r} is cut short, or is not a checkpoint. Restore it from a copy.")
        try:
            with zipfile.ZipFile(file) as archive:
                has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out
                is_damaged = has_checksums and archive.testzip() is not None
        except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError, OSError):
            is_damaged = True
    if is_damaged:
        raise InputError(f"{str(checkpoint)!r} is damaged. Restore it from a copy.")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_partial_files(folder: Path, name: str = "") -> None:
    """Remove what a killed process left of the files whose names begin with `name`. Hold their lock first."""
    for path in folder.glob(".*.partial"):
        if path.name.startswith(f".{name}") and path.is_file():
            path.unlink(missing_ok=True)


@contextmanager
def locked(lock: Path, what: Path) -> Iterator[None]:
    """Keep other commands away from `what`. The system frees the lock if this process is killed."""
    from filelock import FileLock, Timeout

    guard = FileLock(lock, timeout=_SECONDS_FOR_A_LOCK)
    try:
        guard.acquire()
    except Timeout:
        raise InputError(f"{str(what)!r} is in use by another command. Wait until that has ended.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, so that nobody locks a file that is about to go
            lock.unlink()
        guard.release()


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Wait for the other processes that use this lock. Where it cannot be made, nothing else can be written either."""
    from filelock import FileLock

    with ExitStack() as held:
        with suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(lock))
        yield


@contextmanager
def locked_output(path: Path) -> Iterator[None]:
    """Lock a file or a folder that need not exist yet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.name}{LOCK_FILE}"), path):
        remove_partial_files(path.parent, f"{path.name}.")
        yield
