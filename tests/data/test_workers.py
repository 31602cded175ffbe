"""The loader: its order, what reaches its workers, and what it says when one of them fails."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_reg as reg
from lightning_reg.data.loader import BatchLoader, Stages
from tests.commands import image_folder, python


def batches(load):
    rows = np.arange(4)
    options = {"batch_size": 4, "shuffle": False, "seed": 0, "num_workers": 1, "trainer": None}
    return list(BatchLoader(rows, rows, Stages(load), **options))


def reset_connection(rows=None):
    raise ConnectionResetError(104, "Connection reset by peer")


class LastWords:
    """A batch that cannot be received, from a worker that is seen to be dead only afterwards."""

    def __init__(self, rows):
        threading.Timer(0.2, os._exit, [0]).start()

    def __reduce__(self):
        return reset_connection, ()


def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named():
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        batches(LastWords)


def test_the_error_of_a_living_worker_stays_its_own():
    with pytest.raises(ConnectionResetError):
        batches(reset_connection)


def noisy_table(workers=0):
    rows = torch.utils.data.TensorDataset(torch.arange(80.0)[:, None], torch.arange(80) % 2)
    return reg.TabularDataModule(rows, batch_size=8, transform=reg.augment.FeatureNoise(0.5), num_workers=workers)


def test_each_epoch_has_another_order_of_the_same_samples():
    data = noisy_table()
    data.transform = None
    loader = data.train_dataloader()
    first, second = (torch.cat([x for x, _ in loader]).flatten() for _ in range(2))
    assert torch.equal(first.sort().values, second.sort().values)
    assert (first != second).float().mean() > 0.8


def test_a_changed_strength_reaches_the_workers_and_a_checkpoint():
    def epochs(data):
        loader = data.train_dataloader()
        first = torch.cat([x for x, _ in loader])
        data.transform.std = 50
        return first, torch.cat([x for x, _ in loader])

    data, resumed = noisy_table(workers=1), noisy_table()
    first, second = found = epochs(data)
    torch.testing.assert_close(found, epochs(noisy_table()))
    assert second.std() > 20 * first.std()
    resumed.load_state_dict(data.state_dict())
    assert resumed.transform.std == 50


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers are spawned")
def test_workers_need_neither_a_guarded_script_nor_picklable_transforms():
    Path("script.py").write_text(
        "import lightning_reg as reg\n"
        "data = reg.ImageDataModule('photos', transform=lambda images: images, cache_gb=0)\n"
        "loader = data.train_dataloader()\n"
        "print(loader.num_workers > 0, sum(len(y) for _, y in loader) == len(data.splits['train']))\n"
    )
    image_folder("photos")
    assert python("script.py").stdout.split() == ["True", "True"]
