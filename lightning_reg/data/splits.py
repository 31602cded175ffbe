"""Seeded, stratified splits that keep groups together."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lightning_reg.core.errors import InputError
from lightning_reg.data.digests import numbered
from lightning_reg.data.notes import note

Rows = NDArray[np.int64]

# With fewer distinct rows than this, repeats are in the nature of the data, and no split could keep them apart.
FEWEST_DISTINCT_ROWS = 30
_NOTABLE_OVERLAP = 0.01


@dataclass
class Index:
    """All that is known about the samples before any is loaded. A sample is a row number."""

    targets: np.ndarray  # class numbers, or floats for regression
    classes: list[str] | None
    # The split that each row was given in. Validation and test splits that are missing come out of "train".
    given: dict[str, Rows] = field(default_factory=dict)
    groups: np.ndarray | None = None  # rows with the same number stay on one side
    digests: np.ndarray | None = None  # of each sample's content, where that is fixed

    def strata(self) -> np.ndarray:
        return self.targets if self.classes else np.zeros(len(self.targets), np.int64)


def consecutive_rows(sizes: dict[str, int]) -> dict[str, Rows]:
    """Number the samples of several splits one after another."""
    ends = np.cumsum(list(sizes.values()))
    return {name: np.arange(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def group_rows(contents: np.ndarray, named: np.ndarray | None, fewest: int = FEWEST_DISTINCT_ROWS) -> np.ndarray | None:
    """Number the rows so that those with the same contents, or in the same named group, share a number."""
    same = numbered(contents)
    if same.max() + 1 < fewest:
        return named
    if named is None:
        return same
    from scipy.sparse import coo_array, csgraph

    size = named.max() + same.max() + 2
    links = coo_array((np.ones(len(same)), (named, same + named.max() + 1)), shape=(size, size))
    joined = csgraph.connected_components(links, directed=False)[1][named]
    # Common rows, such as a text that says "yes", can chain most groups into one. Then the named groups come first.
    return joined if np.bincount(joined).max() <= max(len(joined) / 2, int(np.bincount(named).max())) else named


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
    _note_overlap(index, splits)
    for name in ("train", "val", "test") if test_fraction else ("train", "val"):
        if len(splits[name]) < (2 if name == "train" else 1):
            unit = "groups" if index.groups is not None and np.bincount(index.groups).max() > 1 else "samples"
            raise InputError(f"There are too few {unit} for separate training, validation and test splits.")
    return splits


def _note_overlap(index: Index, splits: dict[str, Rows]) -> None:
    if index.groups is None:
        return
    for name in (name for name in ("val", "test") if name in index.given and len(splits[name])):
        share = np.isin(index.groups[splits[name]], index.groups[splits["train"]]).mean()
        if share >= _NOTABLE_OVERLAP:
            note(f"{share:.0%} of the {name} split repeats training samples or groups, so its figures flatter.")


def _shuffled_groups(index: Index, rows: Rows, rng: np.random.Generator) -> tuple[Rows, list[Rows]]:
    """Return each row's group, and the groups of each stratum in a random order."""
    numbers = rows if index.groups is None else index.groups[rows]
    group = np.cumsum(np.bincount(numbers) > 0)[numbers] - 1  # counted from 0, without gaps
    strata = index.strata()[rows]
    stratum = np.empty(group.max() + 1, np.int64)
    stratum[group] = strata
    stratum[group[stratum[group] != strata]] = -1  # groups with several labels form a stratum of their own
    order = rng.permutation(len(stratum))
    order = order[np.argsort(stratum[order].astype(np.min_scalar_type(-2 - stratum.max())), kind="stable")]  # by radix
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
