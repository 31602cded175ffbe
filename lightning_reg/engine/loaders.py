"""What a user's loader draws from."""

from typing import Any

import numpy as np
from torch.utils import data

from lightning_reg.engine.internals import training_loaders
from lightning_reg.engine.randomness import generators_in

_OVER_ALL_ROWS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def dataset_generators(trainer: Any) -> list[Any]:
    """Return the generators that the training datasets hold themselves, as albumentations' transforms do."""
    return generators_in(
        [loader.dataset for loader in training_loaders(trainer) if isinstance(loader, data.DataLoader)]
    )


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def sampler_of(loader: Any) -> Any:
    """Return what gives a loader's rows one by one, or None if a batch sampler of the user's own groups them."""
    if loader.batch_sampler is None:
        return loader.sampler
    return loader.batch_sampler.sampler if type(loader.batch_sampler) is data.BatchSampler else None


def known_rows(loader: Any) -> np.ndarray | None:
    """Return the rows of its dataset that a loader may give, if that is known without drawing any."""
    sampler = sampler_of(loader)
    if type(sampler) in _OVER_ALL_ROWS:
        return np.arange(len(loader.dataset))
    if isinstance(sampler, data.WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.cpu().numpy())
    if isinstance(sampler, data.SubsetRandomSampler):
        return np.asarray(sampler.indices)
    return np.asarray(sampler) if isinstance(sampler, list | range | np.ndarray) else None
