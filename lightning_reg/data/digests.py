"""A 64-bit digest of each sample, which shows copies, and shows whether data has changed.

Digests are stored with a run, so they must come out the same on every machine and in every release.
"""

from collections.abc import Iterable

import numpy as np
import xxhash

_ODD = np.uint64(0x9E3779B97F4A7C15)


def of_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts), np.uint64)


def of_array(values: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, seed=len(values))


def of_numbers(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), np.inf, values).astype(np.float64).view(np.uint64)  # NaN has many bit patterns


def of_rows(columns: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Combine the digests of each row's cells."""
    digests = np.zeros(count, np.uint64)
    for column in columns:
        digests ^= column
        for _ in range(2):
            digests ^= digests >> np.uint64(32)
            digests *= _ODD
    return digests


def numbered(digests: np.ndarray) -> np.ndarray:
    """Give equal digests one number, counting in order of appearance."""
    order = np.argsort(digests)
    is_new = np.append(True, np.diff(digests[order]) != 0)
    if is_new.all():
        return np.arange(len(digests))
    first = np.empty_like(order)
    first[order] = np.minimum.reduceat(order, np.flatnonzero(is_new))[is_new.cumsum() - 1]
    return (first == np.arange(len(first))).cumsum()[first] - 1
