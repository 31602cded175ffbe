"""A folder of JPEGs to normalised 224 px batches, against timm's loader; and memory when the folder is streamed.

Both sides make a random resized crop, a flip and RandAugment(2, 9), with bilinear interpolation.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from timm.data import create_dataset, create_loader

import lightning_reg as reg
from benchmarks.timing import markdown_table
from lightning_reg import augment


def ours(folder: Path, **options: object) -> Iterable:
    steps = [
        augment.RandomResizedCrop(224),
        augment.RandomHorizontalFlip(),
        augment.RandAugment(interpolation="bilinear"),
    ]
    data = reg.ImageDataModule(
        folder, transform=steps, val_fraction=0.001, test_fraction=0, mean=0.45, std=0.22, **options
    )
    data._channels_last = True  # as under LitClassifier
    return data.train_dataloader()


def timms(folder: Path) -> Iterable:
    options = {"auto_augment": "rand-m9-n2", "interpolation": "bilinear", "color_jitter": 0, "use_prefetcher": False}
    return create_loader(
        create_dataset("", str(folder)), 224, 64, is_training=True, num_workers=os.cpu_count(), **options
    )


def two_epochs(make: Callable[[], Iterable]) -> list[float]:
    """Return the images a second of each. The first pays for indexing, for workers, and for filling the cache."""
    rates, start, loader = [], time.perf_counter(), None
    for _ in range(2):
        loader = loader or make()
        count = sum(len(y) for _, y in loader)
        rates.append(count / (time.perf_counter() - start))
        start = time.perf_counter()
    return rates


def peak_megabytes(folder: Path, copies: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.glob("*/*"):
            Path(scratch, file.parent.name).mkdir(exist_ok=True)
            for copy in range(copies):
                Path(scratch, file.parent.name, f"{copy}-{file.name}").symlink_to(file.absolute())
        for _ in ours(Path(scratch), cache_gb=0, num_workers=0):
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="class folders of photographs")
    folder = parser.parse_args().folder
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = (pool.apply(peak_megabytes, (folder, copies)) for copies in (1, 10))
    loaders = {
        "timm": lambda: timms(folder),
        "Cached": lambda: ours(folder),
        "Streamed": lambda: ours(folder, cache_gb=0),
    }
    turns = []
    for _ in range(6):  # the first turn loads the compiled kernels and fills the system's file cache
        gc.collect()
        turns.append({name: two_epochs(make) for name, make in loaders.items()})

    def cell(name: str, epoch: int) -> str:
        rate = statistics.median(turn[name][epoch] for turn in turns[1:])
        return f"{rate:,.0f} ({statistics.median(turn[name][epoch] / turn['timm'][epoch] for turn in turns[1:]):.1f}×)"

    print(markdown_table(["Images/s", "First epoch", "Later epochs"], ([n, cell(n, 0), cell(n, 1)] for n in loaders)))
    print(f"\nPeak memory, streamed: {small:.0f} MB, and {large:.0f} MB with ten times the files.")


if __name__ == "__main__":
    main()
