import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_reg import InputError
from lightning_reg.data.loader import batch_ends
from lightning_reg.data.splits import Index, make_splits


def index_of(counts, groups=None):
    targets = np.repeat(np.arange(len(counts)), counts)
    return Index(targets, list(map(str, range(len(counts)))), {"train": np.arange(len(targets))}, groups)


counts = st.lists(st.integers(5, 200), min_size=2, max_size=6)
seeds = st.integers(0, 1000)


@given(counts, seeds, st.floats(0.05, 0.4))
def test_splits_divide_the_rows_and_each_class_in_proportion(counts, seed, fraction):
    index = index_of(counts)
    splits = make_splits(index, seed, 0.1, fraction)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(sum(counts)))
    assert np.bincount(index.targets[splits["test"]]) == pytest.approx(fraction * np.array(counts), abs=1)
    assert all(set(index.targets[rows]) == set(range(len(counts))) for rows in splits.values())


@given(counts, seeds, st.integers(4, 9))
def test_a_group_stays_on_one_side(counts, seed, groups):
    index = index_of(counts, np.arange(sum(counts)) % groups)
    for fold in (None, (1, 2)):
        sides = [set(index.groups[rows]) for rows in make_splits(index, seed, 0.2, 0.2, fold=fold).values()]
        assert sum(map(len, sides)) == groups


@given(counts, seeds, st.integers(2, 4))
def test_folds_validate_on_each_row_once_and_share_the_test_split(counts, seed, folds):
    index = index_of(counts)
    plain, *parts = (make_splits(index, seed, 0.1, 0.2, fold=f) for f in [None, *((i, folds) for i in range(folds))])
    assert sorted(np.concatenate([part["val"] for part in parts])) == sorted([*plain["train"], *plain["val"]])
    assert all(np.array_equal(part["test"], plain["test"]) for part in parts)


def test_the_seed_decides():
    first, again, other = (make_splits(index_of([50, 50]), seed, 0.1, 0.2)["test"].tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_a_subset_counts_validation_among_its_labels():
    index = index_of([100, 300])
    splits = make_splits(index, 0, 0.1, 0.2, per_class=40)
    assert [np.bincount(index.targets[splits[name]]).tolist() for name in ("train", "val")] == [[36, 36], [4, 4]]


def test_too_few_samples_are_refused():
    with pytest.raises(InputError, match="too few samples"):
        make_splits(index_of([1, 1]), 0, 0.1, 0.2)


@given(st.integers(8, 500), st.integers(2, 64), st.integers(1, 4))
def test_no_process_gets_a_lone_sample(count, batch_size, processes):
    sizes = np.diff([0, *batch_ends(count, batch_size * processes, 2 * processes)])
    assert sizes.sum() == count
    assert sizes.min() >= 2 * processes
    assert sizes.max() <= batch_size * processes or batch_size < 4
