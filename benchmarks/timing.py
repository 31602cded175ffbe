"""Time several callables against each other on a machine that may be busy."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch


def now() -> float:
    """The time, once a GPU has done the work that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass(frozen=True)
class Timing:
    """Seconds a call, one entry for each repeat."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median


def compare(
    calls: Mapping[str, Callable[[], object]], repeats: int = 7, min_seconds: float = 0.05, warm_up: Iterable[str] = ()
) -> dict[str, Timing]:
    """Warm all or some of the callables up, then time them in turns, so that a slow spell hits all of them alike.

    A turn calls one of them as often as it takes to fill `min_seconds`.
    """
    for name in warm_up or calls:
        calls[name]()
    turns = [{name: _turn(call, min_seconds) for name, call in calls.items()} for _ in range(repeats)]
    return {name: Timing(tuple(turn[name] for turn in turns)) for name in calls}


def ratio(slow: Timing, fast: Timing) -> float:
    """How many times as long `slow` takes as `fast`: the median over turns that ran side by side."""
    return statistics.median(a / b for a, b in zip(slow.samples, fast.samples, strict=True))


def ratio_and_range(slow: Timing, fast: Timing) -> str:
    ratios = [a / b for a, b in zip(slow.samples, fast.samples, strict=True)]
    return f"{ratio(slow, fast):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _turn(call: Callable[[], object], min_seconds: float) -> float:
    count, start = 0, now()
    while True:
        call()
        count += 1
        if (elapsed := now() - start) >= min_seconds:
            return elapsed / count
