"""Opening the files that users name."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from lightning_reg.core.errors import ArgumentError, InputError, first_line, suggest

UTF_8 = "utf-8-sig"  # with or without a byte-order mark
_FIRST_CHARACTERS = 16


@dataclass(frozen=True)
class Opening:
    """How to open a file. This belongs to the file, and is not stored with a model."""

    encoding: str = UTF_8
    sheet: str | None = None
    decimal: str | None = None  # these two take the place of what a model found in its training file
    date_format: str | None = None
    joins_sheets: bool = True  # a run of format 1 read one sheet


def existing(path: str | Path, argument: str = "path") -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, beside, list_all=False)
        raise ArgumentError(argument, f"{str(path)!r} does not exist. {hint}".strip())
    return path


def suffix_of(path: str | Path) -> str:
    """Return ".csv" for "T.CSV" and for "t.csv.gz"."""
    path = Path(path)
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a text file, which may be compressed. What goes wrong while it is read becomes an `InputError`."""
    if path.is_dir():
        raise InputError(f"{str(path)!r} is a folder. Give a file.")
    try:
        "".encode(encoding)
    except LookupError:
        raise ArgumentError("encoding", f"{encoding!r} is not an encoding.") from None
    try:
        if infer_compression(path.name) == "zip":
            _require_one_member(path)
        with LocalFileSystem().open(str(path), "rt", compression="infer", encoding=encoding) as file:
            if "\0" in file.read(_FIRST_CHARACTERS):  # UTF-16 or a binary file, which may pass for UTF-8
                raise UnicodeError
            file.seek(0)
            yield file
    except UnicodeError:
        raise InputError(
            f"{str(path)!r} is not text in {encoding.removesuffix('-sig')}. Save it as UTF-8, or give its encoding "
            "(cp1252, utf-16) as data.encoding, or to predict as --encoding."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{str(path)!r} cannot be read, or is damaged: {first_line(error)}") from None


def _require_one_member(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise InputError(f"{str(path)!r} holds {len(members)} files and folders. Unpack it, and give one file.")
