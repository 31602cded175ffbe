"""Finding the files and the labels in class folders."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.folder import is_ours
from lightning_reg.data import copies, layouts
from lightning_reg.data.encoder import Names
from lightning_reg.data.notes import note
from lightning_reg.data.paths import existing
from lightning_reg.data.splits import Index, consecutive_rows

_UNREAD = "of a type that is not read"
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


def find_files(folder: Path, suffixes: Collection[str]) -> list[str]:
    """Return the files below a folder, in an order that is the same on every system."""
    unread: list[str] = []
    found = _sorted_files(folder, suffixes, unread)
    _note_unused(unread, _UNREAD)
    return found


def _sorted_files(folder: Path, suffixes: Collection[str], unread: list[str]) -> list[str]:
    found = []
    for path in _walk(str(folder), {os.path.realpath(folder)}):
        if _has_suffix(path, suffixes):
            found.append(path)
        elif not _has_suffix(path, _NOTE_SUFFIXES):
            unread.append(path)
    return sorted(found, key=_composed)


def scan_class_folders(
    given: dict[str, str | Path],
    suffixes: Collection[str],
    group: str | None,
    decode: Callable[[str], np.ndarray],
    began_in: int,
) -> tuple[Files, Index]:
    """Index the folders that are given for each split. The training one may hold `train/`, `val/` and `test/`.

    A run that `began_in` format 1 keeps its splits, which have masks among the samples and do not know of copies.
    """
    folders = {split: _folder(path, "path" if split == "train" else f"{split}_path") for split, path in given.items()}
    root = folders.pop("train")
    inner = _split_folders(root, suffixes)
    if inner["train"] != root:
        _note_loose_files(root, suffixes)
    for split in inner.keys() & folders.keys():
        note(f"The folder {str(inner[split])!r} is left out, as data.{split}_path takes its place.")
    folders = inner | folders
    found = {split: _class_files(folder, suffixes, split, began_in > 1) for split, folder in folders.items()}
    classes = sorted({name for by_class in found.values() for name in by_class})
    _check_classes(classes, found["train"], folders["train"])
    paths = [path for by_class in found.values() for files in by_class.values() for path in files]
    numbers = {name: number for number, name in enumerate(classes)}
    targets = [np.full(len(files), numbers[name]) for by_class in found.values() for name, files in by_class.items()]
    sizes = {split: sum(map(len, by_class.values())) for split, by_class in found.items()}
    digests, size = copies.digest_files(paths)
    groups = _groups_from_names(paths, group) if group else None
    if began_in > 1:
        groups = copies.group_copies(copies.decoded_digests(paths, digests, size, decode), groups)
    # On Linux a folder's name may be any bytes.
    names = [os.fsencode(name).decode(errors="backslashreplace") for name in classes]
    index = Index(np.concatenate(targets).astype(np.int64), names, consecutive_rows(sizes), groups, digests)
    return Files.of(paths), index


def input_batches(source: Any, suffixes: Collection[str], size: int) -> Iterator[tuple[Names, list[Any]]]:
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
        yield ({"file": list(map(str, items))} if isinstance(items[0], str | Path) else {}), items


def _groups_from_names(paths: list[str], pattern: str) -> np.ndarray:
    """Number the files by what a regular expression, or its first group, matches in their names."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ArgumentError("group", f"{pattern!r} is not a regular expression: {error}.") from None
    keys = []
    for path in paths:
        name = _composed(Path(path).name)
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
    filled = (f for f in _subfolders(root) if any(_has_suffix(path, suffixes) for path in _walk(str(f), set())))
    listing = {folder: [inner.name for inner in _subfolders(folder)] for folder in map(_unwrapped, filled)}
    return layouts.split_folders(root, listing)


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often puts a folder inside one of the same name."""
    inner = folder / folder.name
    return inner if inner.is_dir() and [entry.name for entry in _entries(str(folder))] == [folder.name] else folder


def _class_files(folder: Path, suffixes: Collection[str], split: str, skips_masks: bool) -> dict[str, list[str]]:
    layouts.refuse_masks(_subfolders(folder))
    by_class, unread, masks = {}, list[str](), list[str]()
    for subfolder in _subfolders(folder):
        if files := _sorted_files(subfolder, suffixes, unread):
            by_class[_composed(subfolder.name)] = samples = layouts.without_masks(files) if skips_masks else files
            masks += sorted(set(files) - set(samples)) if len(samples) < len(files) else []
        elif split == "train":
            raise InputError(f"The class folder {str(subfolder)!r} is empty: it has no file that can be read.")
    if not by_class:
        raise InputError(f"{str(folder)!r} has no class folders. Put each class's files in a folder of its name.")
    _note_unused(unread, _UNREAD)
    _note_unused(masks, "that are masks of other images")
    _note_loose_files(folder, suffixes)
    return by_class


def _note_loose_files(folder: Path, suffixes: Collection[str]) -> None:
    loose = [entry.path for entry in _entries(str(folder)) if entry.is_file() and _has_suffix(entry.name, suffixes)]
    _note_unused(loose, "in no class folder")


def _check_classes(classes: list[str], training: dict[str, list[str]], folder: Path) -> None:
    if len(classes) < 2:
        raise InputError(f"{str(folder)!r} has one class, {classes[0]!r}. Give the folder that holds the classes.")
    spellings = {name.casefold().strip(): name for name in training}
    for name in classes:
        if name in training:
            continue
        if twin := spellings.get(name.casefold().strip()):
            raise InputError(f"The class {twin!r} is spelt {name!r} in another split. Rename one of the folders.")
        note(f"The class {name!r} has no training samples.")


def _note_unused(paths: list[str], reason: str) -> None:
    if paths:
        note(f"{len(paths)} file(s) {reason} are left out, such as {min(paths)!r}.")


def _has_suffix(name: str, suffixes: Collection[str]) -> bool:
    return os.path.splitext(name)[1].lower() in suffixes  # noqa: PTH122


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]


def _subfolders(folder: Path) -> list[Path]:
    paths = sorted((entry.path for entry in _entries(str(folder)) if entry.is_dir()), key=_composed)
    return [inner for inner in map(Path, paths) if not is_ours(inner)]


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif (target := os.path.realpath(entry.path)) not in visited:  # links may form a loop
            visited.add(target)
            yield from _walk(entry.path, visited)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores an accent as a character of its own
