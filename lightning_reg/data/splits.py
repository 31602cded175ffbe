"""Seeded, stratified splits that keep groups together."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lightning_reg.core.errors import InputError

Rows = NDArray[np.int64]


@dataclass
class Index:
    """All that is known about the samples before any is loaded. A sample is a row number."""

    targets: np.ndarray  # class numbers, or floats for regression
    classes: list[str] | None
    # The split that each row was given in. Validation and test splits that are missing come out of "train".
    given: dict[str, Rows] = field(default_factory=dict)
    groups: np.ndarray | None = None  # rows with the same number stay on one side

    def strata(self) -> np.ndarray:
        return self.targets if self.classes else np.zeros(len(self.targets), np.int64)


def consecutive_rows(sizes: dict[str, int]) -> dict[str, Rows]:
    """Number the samples of several splits one after another."""
    ends = np.cumsum(list(sizes.values()))
    return {name: np.arange(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def make_splits(
    index: Index,
    seed: int,
    val_fraction: float,
    test_fraction: float,
    per_class: int | None = None,
    fold: tuple[int, int] | None = None,
) -> dict[str, Rows]:
    """Return the rows of "train", "val" and "test". `fold=(i, k)` validates on the i-th of k parts."""
    splits = dict(index.given)
    pool = splits["train"]
    # A generator for each step, so that the test split is the same whatever is asked of the rest.
    test_rng, subset_rng, val_rng = np.random.default_rng(seed).spawn(3)
    if "test" not in splits:
        pool, splits["test"] = _hold_out(index, pool, test_fraction, test_rng)
    if per_class is not None:
        pool = _take_per_class(index, pool, per_class, subset_rng)
    if fold is not None:
        pool = np.concatenate([pool, splits.get("val", pool[:0])])
        held = _folds(index, pool, fold[1], val_rng) == fold[0]
        pool, splits["val"] = pool[~held], pool[held]
    elif "val" not in splits:
        pool, splits["val"] = _hold_out(index, pool, val_fraction, val_rng)
    splits["train"] = pool
    for name in index.given.keys() - {"train"} if index.groups is not None else ():
        if (share := np.isin(index.groups[splits[name]], index.groups[pool]).mean()) > 0.5:  # type: ignore[index]
            warnings.warn(
                f"{share:.0%} of the {name} split repeats training rows or groups, so its figures flatter.",
                stacklevel=1,
            )
    for name in ("train", "val", "test") if test_fraction else ("train", "val"):
        if len(splits[name]) < (2 if name == "train" else 1):
            unit = "groups" if index.groups is not None else "samples"
            raise InputError(f"There are too few {unit} for separate training, validation and test splits.")
    return splits


def _shuffled_groups(index: Index, rows: Rows, rng: np.random.Generator) -> tuple[Rows, list[Rows]]:
    """Return each row's group, and the groups of each stratum in a random order."""
    _, group = np.unique(rows if index.groups is None else index.groups[rows], return_inverse=True)
    strata = index.strata()[rows]
    stratum = np.empty(group.max() + 1, np.int64)
    stratum[group] = strata
    stratum[group[stratum[group] != strata]] = -1  # groups with several labels form a stratum of their own
    order = rng.permutation(len(stratum))
    order = order[np.argsort(stratum[order], kind="stable")]
    return group, np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1)


def _hold_out(index: Index, rows: Rows, fraction: float, rng: np.random.Generator) -> tuple[Rows, Rows]:
    if not fraction or not len(rows):
        return rows, rows[:0]
    group, strata = _shuffled_groups(index, rows, rng)
    sizes = np.bincount(group)
    held = np.zeros(len(sizes), bool)
    for groups in strata:
        taken = np.cumsum(sizes[groups])
        if len(groups) > 1:  # both sides get at least one
            held[groups[: 1 + np.abs(taken[:-1] - fraction * taken[-1]).argmin()]] = True
    return rows[~held[group]], rows[held[group]]


def _folds(index: Index, rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    group, strata = _shuffled_groups(index, rows, rng)
    order = np.concatenate(strata)
    return (np.argsort(order) % count)[group]


def _take_per_class(index: Index, rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    rows = rng.permutation(rows)
    rows = rows[np.argsort(index.strata()[rows], kind="stable")]
    strata = index.strata()[rows]
    place_in_class = np.arange(len(rows)) - np.searchsorted(strata, strata)
    return np.sort(rows[place_in_class < count])


def spread(rows: Rows, count: int) -> list[int]:
    """Return up to `count` rows, evenly spaced."""
    return rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))].tolist() if len(rows) else []
