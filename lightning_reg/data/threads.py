"""Working through many files or columns side by side."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch

_SECONDS_WORTH_A_THREAD = 2e-4


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Decoders and Arrow let go of the interpreter's lock, which pays unless the items are tiny. The first few tell."""
    items, results, quickest = iter(items), [], math.inf
    for item in islice(items, 3):
        started = time.perf_counter()
        results.append(function(item))
        quickest = min(quickest, time.perf_counter() - started)
    if quickest < _SECONDS_WORTH_A_THREAD or torch.get_num_threads() == 1:
        return [*results, *map(function, items)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # A few at a time: the pool would make a future for each of a million files.
        while some := list(islice(items, 1024)):
            results += pool.map(function, some)
    return results
