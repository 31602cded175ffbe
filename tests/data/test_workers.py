"""What a loader says when one of its workers fails."""

import os
import threading

import numpy as np
import pytest

from lightning_reg.data.loader import BatchLoader, Stages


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
