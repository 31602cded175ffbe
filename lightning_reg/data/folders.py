"""Finding the files and the labels in class folders."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.data.splits import Index, consecutive_rows

_SPLIT_NAMES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val", "dev": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "__pycache__"}
_NOTE_SUFFIXES = {".txt", ".md", ".json", ".xml", ".csv", ".yaml", ".yml", ".ini", ".xmp", ".aae", ".html", ".pdf"}


@dataclass(eq=False)
class Files:
    """Paths packed into one array. In a list of strings, each forked worker would come to copy them all."""

    _packed: bytes
    _ends: np.ndarray

    @classmethod
    def of(cls, paths: list[str]) -> "Files":
        encoded = list(map(os.fsencode, paths))
        return cls(b"".join(encoded), np.cumsum([0, *map(len, encoded)]))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return os.fsdecode(self._packed[self._ends[row] : self._ends[row + 1]])


def existing(path: str | Path, argument: str = "path") -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, beside, list_all=False)
        raise ArgumentError(argument, f"{str(path)!r} does not exist. {hint}".strip())
    return path


def find_files(folder: Path, suffixes: Collection[str]) -> list[str]:
    """Return the files below a folder, in an order that is the same on every system."""
    found, others = [], []
    for path in _walk(str(folder), {os.path.realpath(folder)}):
        if _has_suffix(path, suffixes):
            found.append(path)
        elif not _has_suffix(path, _NOTE_SUFFIXES):
            others.append(path)
    _warn_unused(others, "of a type that is not read")
    return sorted(found, key=_composed)


def scan_class_folders(given: dict[str, str | Path], suffixes: Collection[str]) -> tuple[Files, Index]:
    """Index the folders that are given for each split. The training one may hold `train/`, `val/` and `test/`."""
    folders = {split: _folder(path, "path" if split == "train" else f"{split}_path") for split, path in given.items()}
    root = folders.pop("train")
    folders = _split_folders(root, suffixes) | folders
    found = {split: _class_files(folder, suffixes, split) for split, folder in folders.items()}
    classes = sorted({name for by_class in found.values() for name in by_class})
    _check_classes(classes, found["train"], folders["train"])
    paths = [path for by_class in found.values() for files in by_class.values() for path in files]
    numbers = {name: number for number, name in enumerate(classes)}
    targets = [np.full(len(files), numbers[name]) for by_class in found.values() for name, files in by_class.items()]
    sizes = {split: sum(map(len, by_class.values())) for split, by_class in found.items()}
    return Files.of(paths), Index(np.concatenate(targets).astype(np.int64), classes, consecutive_rows(sizes))


def input_batches(source: Any, suffixes: Collection[str], size: int) -> Iterator[tuple[list[str] | None, list[Any]]]:
    """Cut a file, a folder, or an iterable of files or of inputs in memory into batches, with the files' names."""
    if isinstance(source, str | Path):
        path = existing(source, "input")
        source = find_files(path, suffixes) if path.is_dir() else [str(path)]
        if not source:
            raise InputError(f"{str(path)!r} has no file that can be read.")
    elif not isinstance(source, Iterable):
        source = [source]
    remaining = iter(source)
    while items := list(islice(remaining, size)):
        yield ([str(item) for item in items] if isinstance(items[0], str | Path) else None), items


def groups_from_names(files: Files, pattern: str) -> np.ndarray:
    """Number the files by what a regular expression, or its first group, matches in their names."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ArgumentError("group", f"{pattern!r} is not a regular expression: {error}.") from None
    keys = []
    for row in range(len(files)):
        name = _composed(Path(files[row]).name)
        if not (match := expression.search(name)):
            raise ArgumentError("group", f"{pattern!r} does not match the file name {name!r}.")
        keys.append(match[min(1, expression.groups)])
    return np.unique(keys, return_inverse=True)[1]


def _folder(path: str | Path, argument: str) -> Path:
    folder = existing(path, argument)
    if not folder.is_dir():
        raise ArgumentError(argument, f"{str(folder)!r} is a file. Give a folder of class folders; unpack an archive.")
    return folder


def _split_folders(root: Path, suffixes: Collection[str]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    others = []
    for folder in _subfolders(root):
        split = _split_named_by(folder)
        if split in named:
            raise InputError(f"Both {str(named[split])!r} and {str(folder)!r} name the same split. Keep one.")
        if split:
            named[split] = folder
        else:
            others.append(folder)
    # Among vehicles, "train" is a class. It is a split when it is not one of several ordinary folders.
    others = [folder for folder in others if any(_has_suffix(p, suffixes) for p in _walk(str(folder), set()))]
    if "train" not in named or (others and len(named) == 1 and not _subfolders(named["train"])):
        return {"train": root}
    if others:
        raise InputError(f"{str(others[0])!r} lies beside {named['train'].name}/, but is not val/ or test/. Move it.")
    return {split: named[split] for split in ("train", "val", "test") if split in named}


def _split_named_by(folder: Path) -> str | None:
    """Take `seg_train` and `Test_Set` too, but not a class such as `test tube`, which holds files."""
    words = re.split("[^a-z]+", folder.name.lower())
    splits = {_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 and (len(words) == 1 or len(_subfolders(folder)) > 1) else None


def _class_files(folder: Path, suffixes: Collection[str], split: str) -> dict[str, list[str]]:
    by_class = {}
    for subfolder in _subfolders(folder):
        if files := find_files(subfolder, suffixes):
            by_class[_composed(subfolder.name)] = files
        elif split == "train":
            raise InputError(f"The class folder {str(subfolder)!r} is empty: it has no file that can be read.")
    if not by_class:
        raise InputError(f"{str(folder)!r} has no class folders. Put each class's files in a folder of its name.")
    loose = [e.path for e in _entries(str(folder)) if e.is_file() and _has_suffix(e.name, suffixes)]
    _warn_unused(loose, "in no class folder")
    return by_class


def _check_classes(classes: list[str], training: dict[str, list[str]], folder: Path) -> None:
    if len(classes) < 2:
        raise InputError(f"{str(folder)!r} has one class, {classes[0]!r}. Give the folder that holds the classes.")
    spellings = {name.casefold().strip(): name for name in training}
    for name in classes:
        if name in training:
            continue
        if twin := spellings.get(name.casefold().strip()):
            raise InputError(f"The class {twin!r} is spelt {name!r} in another split. Rename one of the folders.")
        warnings.warn(f"The class {name!r} has no training samples.", stacklevel=1)


def _warn_unused(paths: list[str], reason: str) -> None:
    if paths:
        warnings.warn(f"{len(paths)} file(s) {reason} are left out, such as {paths[0]!r}.", stacklevel=1)


def _has_suffix(name: str, suffixes: Collection[str]) -> bool:
    return os.path.splitext(name)[1].lower() in suffixes  # noqa: PTH122


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]


def _subfolders(folder: Path) -> list[Path]:
    return [Path(path) for path in sorted((e.path for e in _entries(str(folder)) if e.is_dir()), key=_composed)]


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif (target := os.path.realpath(entry.path)) not in visited:  # links may form a loop
            visited.add(target)
            yield from _walk(entry.path, visited)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores an accent as a character of its own
