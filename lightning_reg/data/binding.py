"""What ties a checkpoint to the samples that it was trained on, wherever their files are now."""

import zlib
from collections.abc import Mapping
from typing import Any

from lightning_reg.core.errors import InputError
from lightning_reg.data.digests import of_array
from lightning_reg.data.splits import Index, Rows

_SPLITS = {"train": "training", "val": "validation", "test": "test"}


def fingerprint(index: Index, splits: Mapping[str, Rows]) -> dict[str, list[Any]]:
    contents = [values for values in (index.targets, index.digests) if values is not None]
    return {name: [len(splits[name]), *(f"{of_array(c[splits[name]]):016x}" for c in contents)] for name in _SPLITS}


def require_same(state: Mapping[str, Any], index: Index, splits: Mapping[str, Rows]) -> None:
    """Refuse to go on with other samples or other splits: trained ones could then be tested."""
    if "samples" not in state:  # format 1 knows only which rows it validated on, and their targets
        rows = splits["val"]
        if state["split_checksum"] != zlib.crc32(rows.tobytes() + index.targets[rows].tobytes()):
            raise refusal("The data has changed since the checkpoint was saved, and so would its splits.")
        return
    now = fingerprint(index, splits)
    # A test file of its own was never trained on, and no choice went by it.
    for name in (name for name in _SPLITS if name != "test" or "test" not in index.given):
        (count, targets, *_), (stored_count, stored_targets, *_) = now[name], state["samples"][name]
        if count != stored_count:
            change = f"had {stored_count} samples, and would have {count}"
        elif now[name] != state["samples"][name]:
            change = f"would have other {'samples' if targets == stored_targets else 'targets'}, or another order"
        else:
            continue
        raise refusal(f"The data or its splits have changed since the checkpoint: the {_SPLITS[name]} split {change}.")


def refusal(cause: str) -> InputError:
    return InputError(f"{cause} Resume with the data as it was, or start a new run.")
