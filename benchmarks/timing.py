"""Time several callables against each other on a machine that may be busy."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass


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
    calls: Mapping[str, Callable[[], object]], repeats: int = 7, min_seconds: float = 0.05
) -> dict[str, Timing]:
    """Warm each callable up, then time them in turns, so that a slow spell hits all of them alike.

    A turn calls one of them as often as it takes to fill `min_seconds`.
    """
    for call in calls.values():
        call()
    turns = [{name: _turn(call, min_seconds) for name, call in calls.items()} for _ in range(repeats)]
    return {name: Timing(tuple(turn[name] for turn in turns)) for name in calls}


def ratio(slow: Timing, fast: Timing) -> float:
    """How many times as long `slow` takes as `fast`: the median over turns that ran side by side."""
    return statistics.median(a / b for a, b in zip(slow.samples, fast.samples, strict=True))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _turn(call: Callable[[], object], min_seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while True:
        call()
        count += 1
        if (elapsed := time.perf_counter() - start) >= min_seconds:
            return elapsed / count
