"""Finding copies among files, so that no picture or clip is tested that was also trained on."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import xxhash

from lightning_reg.core.errors import InputError
from lightning_reg.data.digests import of_array
from lightning_reg.data.splits import FEWEST_DISTINCT_ROWS, group_rows
from lightning_reg.data.threads import in_threads

# A data set may be far too large to read before training. Then pieces of each file stand for it.
_MOST_BYTES_READ = 2**31
_FEWEST_BYTES_A_FILE, _PIECE = 2**12, 2**16
MOST_BYTES_DECODED = 2**30
_FEW_FILES, _FEW_BYTES = 2000, 2**25
_JPEG_METADATA = {bytes([0xFF, marker]) for marker in (*range(0xE0, 0xF0), 0xFE)}


def digest_files(paths: Sequence[str]) -> tuple[np.ndarray, int]:
    """Return each file's digest, and their size in all."""
    allowance = max(_FEWEST_BYTES_A_FILE, _MOST_BYTES_READ // max(1, len(paths)))
    found = np.array(in_threads(lambda path: _digest(path, allowance), paths), np.uint64).reshape(-1, 2)
    return found[:, 0].copy(), int(found[:, 1].sum())


def _digest(path: str, allowance: int) -> tuple[int, int]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123  (a Path takes longer to make than a small file to read)
            start = _past_jpeg_metadata(file)
            size = file.seek(0, os.SEEK_END) - start
            digest = xxhash.xxh3_64(seed=max(0, size))
            count = max(1, allowance // _PIECE) if size > allowance else 1
            length = max(0, min(size, allowance // count))
            for piece in range(count):
                file.seek(start + max(0, (2 * piece + 1) * size // (2 * count) - length // 2))
                for rest in range(length, 0, -_PIECE * 16):
                    digest.update(file.read(min(rest, _PIECE * 16)))
            return digest.intdigest(), max(0, size)
    except OSError as error:
        raise InputError(f"Cannot read {path!r}: {error.strerror}.") from None


def _past_jpeg_metadata(file: BinaryIO) -> int:
    """Photo managers rewrite the tags of their copies, and leave the picture as it is."""
    start = 0
    if file.read(2) == b"\xff\xd8":
        start = 2
        while (head := file.read(4))[:2] in _JPEG_METADATA:
            start = file.seek(start + 2 + int.from_bytes(head[2:]))
    return start


def decoded_digests(
    paths: Sequence[str], digests: np.ndarray, size: int, decode: Callable[[str], np.ndarray]
) -> np.ndarray:
    """Return digests that also agree for a copy in another file format, if decoding all files is affordable."""
    # Copies of a JPEG file nearly always have its bytes, so among those only a moment is spent on the rest.
    is_quick = len(paths) <= _FEW_FILES and size <= _FEW_BYTES
    if size > MOST_BYTES_DECODED or (not is_quick and all(p.lower().endswith((".jpg", ".jpeg")) for p in paths)):
        return digests

    def digest(row: int) -> int:
        with suppress(InputError):  # it is reported if it is used
            return of_array(decode(paths[row]))
        return int(digests[row])

    return np.array(in_threads(digest, range(len(paths))), np.uint64)


def group_copies(digests: np.ndarray, named: np.ndarray | None) -> np.ndarray | None:
    """Unlike rows, even a few pictures are not the same by chance. Only a set of little but copies is left as it is."""
    return group_rows(digests, named, min(FEWEST_DISTINCT_ROWS, len(digests) // 4))
