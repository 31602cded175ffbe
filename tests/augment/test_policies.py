"""The policies' draws against the distributions that torchvision's tables define."""

import functools
import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from lightning_reg import augment as A
from lightning_reg.augment import primitives
from lightning_reg.augment.operations import Canvas, operation

HEIGHT, WIDTH, COUNT = 40, 67, 20_000


def key(edit, parameter):
    return edit, *(np.ravel(parameter).astype(float).round(4) + 0.0).tolist()


@pytest.fixture
def drawn(monkeypatch):
    """Return, for each call of the edit primitive, how often each chain of edits was asked for."""
    calls = []

    def record(images, steps):
        chains = [[] for _ in range(len(images))]
        for step in steps:
            distinct, which = np.unique(step.parameters, axis=0, return_inverse=True)
            keys = [key(step.edit, parameter) for parameter in distinct]
            for row, index in zip(step.rows.tolist(), which.tolist(), strict=True):
                chains[row].append(keys[index])
        calls.append(Counter(map(tuple, chains)))
        return images

    def draw(transform):
        transform(torch.empty(COUNT, 3, HEIGHT, WIDTH, dtype=torch.uint8, device="meta"))
        return calls

    monkeypatch.setattr(primitives.device, "edit", record)
    return draw


def outcomes(space, name, bins, levels, interpolation="nearest"):
    """The chance of each edit, when a level and a sign are drawn evenly for this operation."""
    scale, signed = space[name]
    magnitudes = scale(bins, HEIGHT, WIDTH)
    values = np.zeros(1) if magnitudes is None else magnitudes.double().numpy()[list(levels)].round(5)
    values = np.append(values, -values) if signed else values
    found = operation(name, values, Canvas(3, HEIGHT, WIDTH, interpolation))
    if found is None:
        return {(): 1.0}
    return mixture([{(key(found.edit, parameter),): 1.0} for parameter in found.parameters])


def mixture(parts, weights=None):
    total = defaultdict(float)
    for part, weight in zip(parts, weights or [1 / len(parts)] * len(parts), strict=True):
        for chain, chance in part.items():
            total[chain] += weight * chance
    return total


def then(first, second):
    pairs = list(itertools.product(first.items(), second.items()))
    return mixture([{a + b: p * q} for (a, p), (b, q) in pairs], [1] * len(pairs))


def assert_follows(counts, chances):
    assert set(counts) <= set(chances)
    expected = np.array([chance * counts.total() for chance in chances.values()])
    observed = np.array([counts[chain] for chain in chances])
    possible = expected > 0
    assert not observed[~possible].any()
    chi_square = ((observed - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_square < possible.sum() + 5 * (2 * possible.sum()) ** 0.5


@pytest.mark.parametrize(("num_ops", "magnitude", "bins"), [(2, 9, 31), (1, 10, 11), (0, 9, 31)])
def test_rand_augment(drawn, num_ops, magnitude, bins):
    space = v2.RandAugment._AUGMENTATION_SPACE
    one = mixture([outcomes(space, name, bins, [magnitude]) for name in space])
    (counts,) = drawn(A.RandAugment(num_ops, magnitude, bins))
    assert_follows(counts, functools.reduce(then, [one] * num_ops, {(): 1.0}))


def test_trivial_augment_wide(drawn):
    space = v2.TrivialAugmentWide._AUGMENTATION_SPACE
    (counts,) = drawn(A.TrivialAugmentWide())
    assert_follows(counts, mixture([outcomes(space, name, 31, range(31)) for name in space]))


@pytest.mark.parametrize("policy", list(v2.AutoAugmentPolicy))
def test_auto_augment(drawn, policy):
    def maybe(name, chance, level):
        applied = outcomes(v2.AutoAugment._AUGMENTATION_SPACE, name, 10, [level])
        return mixture([applied, {(): 1.0}], [chance, 1 - chance])

    pairs = [then(maybe(*first), maybe(*second)) for first, second in v2.AutoAugment(policy)._policies]
    (counts,) = drawn(A.AutoAugment(policy))
    assert_follows(counts, mixture(pairs))


@pytest.mark.parametrize("all_ops", [True, False])
def test_aug_mix_chains(drawn, all_ops):
    space = v2.AugMix._AUGMENTATION_SPACE if all_ops else v2.AugMix._PARTIAL_AUGMENTATION_SPACE
    first, second = drawn(A.AugMix(severity=4, mixture_width=2, all_ops=all_ops))
    assert first != second
    assert_follows(Counter(map(len, first.elements())), dict.fromkeys([1, 2, 3], 1 / 3))
    edits = Counter((edit,) for chain in first.elements() for edit in chain)
    assert_follows(edits, mixture([outcomes(space, name, 10, range(4), "bilinear") for name in space]))


def test_aug_mix_weights(monkeypatch, assert_same_distribution):
    # Each of the image and its two chains lights one channel, so the output shows the weights.
    lit = iter(255 * torch.eye(3, dtype=torch.uint8).view(3, 1, 3, 1, 1).expand(-1, 3000, -1, -1, -1))
    monkeypatch.setattr(primitives.cpu, "edit", lambda images, steps: next(lit))
    levels = A.AugMix(mixture_width=2, alpha=2.0)(next(lit)).flatten(1).float()
    kept, split = torch.distributions.Beta(2.0, 2.0).sample((2, 3000))
    assert (levels.sum(dim=1) - 255).abs().max() <= 1
    assert_same_distribution(levels[:, 0], (255 * kept).round())
    assert_same_distribution(levels[:, 2], (255 * (1 - kept) * split).round())


def test_steps_apply_in_order_to_their_own_rows(pictures, backend):
    images = pictures(30)
    torch.manual_seed(0)
    rng = A.draws.generator()
    menu = A.RandAugment()._menu(images, 31)
    steps = menu.steps(rng, rng.integers(14, size=(3, 30)), 9)
    expected = images.clone()
    for step in steps:
        alone = step._replace(rows=np.arange(len(step.rows)))
        expected[step.rows] = primitives.for_batch(images).edit(expected[step.rows], [alone])
    assert torch.equal(primitives.for_batch(images).edit(images, steps), expected)
