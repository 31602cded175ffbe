"""Where images come from: files, arrays, a user's `Dataset`, or a named set."""

import gzip
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch

from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.files import LOCK_FILE, one_at_a_time
from lightning_reg.data.copies import MOST_BYTES_DECODED, group_copies
from lightning_reg.data.digests import of_array
from lightning_reg.data.folders import Files
from lightning_reg.data.image.decode import Reduction, Tones, as_pixels, opened, own_values, read_image, upright_size
from lightning_reg.data.image.survey import Look, look_at, look_at_file
from lightning_reg.data.labels import length_of, number_labels, read_pair
from lightning_reg.data.paths import existing
from lightning_reg.data.splits import Index, consecutive_rows

Name = Literal["digits", "cifar10", "cifar100", "fashion-mnist"]


class Images(Protocol):
    channels: int
    # False when a row gives another image each time, so that holding one in memory would freeze it.
    repeatable: bool

    def read(self, row: int, tones: Tones, reduction: Reduction) -> np.ndarray: ...

    def look(self, row: int) -> Look: ...

    def size(self, row: int) -> tuple[int, int]: ...


@dataclass(eq=False)
class FileImages:
    files: Files
    channels: int = 3
    repeatable: bool = True

    def read(self, row: int, tones: Tones, reduction: Reduction) -> np.ndarray:
        return read_image(self.files[row], tones, reduction)

    def look(self, row: int) -> Look:
        return look_at_file(self.files[row])

    def size(self, row: int) -> tuple[int, int]:
        with opened(self.files[row]) as image:
            return upright_size(image)


class DatasetImages:
    """Several datasets of (image, label) pairs, one after another."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets = datasets
        self._starts = np.cumsum([0, *map(length_of, datasets)])
        probes = np.linspace(0, self._starts[-1] - 1, 16).astype(int).tolist()
        with torch.random.fork_rng(devices=[]):
            pairs = [(own_values(self._image(row)), own_values(self._image(row))) for row in probes]
        self.channels = max(first.shape[2] for first, _ in pairs)
        self.repeatable = all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
        self._bytes = np.mean([first.nbytes for first, _ in pairs]) * self._starts[-1]

    def _image(self, row: int) -> Any:
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return read_pair(self._datasets[part], int(row - self._starts[part]))[0]

    def read(self, row: int, tones: Tones, reduction: Reduction) -> np.ndarray:
        pixels = as_pixels(self._image(row), tones)
        reduction(*pixels.shape[:2])
        return pixels

    def look(self, row: int) -> Look:
        return look_at(self._image(row))

    def size(self, row: int) -> tuple[int, int]:
        return own_values(self._image(row)).shape[:2]

    def copies(self) -> np.ndarray | None:
        """Number the images so that copies share a number, where reading them all is possible and affordable."""
        if not self.repeatable or self._bytes > MOST_BYTES_DECODED:
            return None
        with torch.random.fork_rng(devices=[]):
            pairs = (read_pair(dataset, row) for dataset in self._datasets for row in range(len(dataset)))
            return group_copies(np.array([of_array(own_values(image)) for image, _ in pairs], np.uint64), None)


@dataclass
class _Arrays:
    images: Any
    targets: Any
    classes: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        return self.images[row], int(self.targets[row])


def from_datasets(given: dict[str, Any], began_in: int) -> tuple[Images, Index]:
    images = DatasetImages(list(given.values()))
    labels = [label for dataset in given.values() for label in _labels(dataset)]
    targets, classes = number_labels(labels, getattr(given["train"], "classes", None))
    rows = consecutive_rows({split: len(dataset) for split, dataset in given.items()})
    return images, Index(targets, classes, rows, images.copies() if began_in > 1 else None)


def _labels(dataset: Any) -> list[Any]:
    # Reading every sample just for its label is slow, so `targets` is used where it agrees with the samples.
    listed = np.asarray(getattr(dataset, "targets", ())).tolist()
    probes = np.linspace(0, len(dataset) - 1, 16).astype(int).tolist()
    with torch.random.fork_rng(devices=[]):
        if len(listed) == len(dataset) and all(read_pair(dataset, row)[1] == listed[row] for row in probes):
            return listed
        return [read_pair(dataset, row)[1] for row in range(len(dataset))]


def named_set(name: Name, root: str | Path | None, download: bool) -> dict[str, Any] | None:
    """Return the splits of a named set, or None if `root` does not hold it in its published form."""
    if name == "digits":
        if root is not None:
            return None
        from sklearn.datasets import load_digits

        digits = load_digits()
        return {"train": _Arrays(np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target)}

    from torchvision import datasets

    kind = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100, "fashion-mnist": datasets.FashionMNIST}[name]
    folder = Path(torch.hub.get_dir()).parent / "datasets" if root is None else existing(root)
    if name == "fashion-mnist" and (folder / "train-images-idx3-ubyte.gz").exists():
        return {split: _read_idx(folder, stem, kind.classes) for split, stem in (("train", "train"), ("test", "t10k"))}
    if folder.name == getattr(kind, "base_folder", kind.__name__):
        folder = folder.parent
    try:
        fetches = download and root is None
        with one_at_a_time(folder / f".{name}{LOCK_FILE}") if fetches else nullcontext():
            test = kind(folder, False, download=fetches)  # which fetches both splits
        parts = {"train": kind(folder, True), "test": test}
    except (RuntimeError, OSError) as error:
        if root is not None:
            return None
        problem = f"could not be downloaded ({error})" if download else "is not on disk, and `download` is off"
        raise ArgumentError("path", f"{name} {problem}. Give a folder that holds it.") from None
    return {split: _Arrays(np.asarray(part.data), part.targets, part.classes) for split, part in parts.items()}


def _read_idx(folder: Path, stem: str, classes: Sequence[str]) -> _Arrays:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((folder / f"{stem}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return _Arrays(read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8), classes)
