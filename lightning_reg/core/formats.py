"""The version of everything that is stored: checkpoints, run folders and exports."""

from collections.abc import Mapping
from typing import Any

from lightning_reg.core.errors import InputError

FORMAT_VERSION = 2
CHECKPOINT_KEY = "lightning_reg"


def check_version(stored: Mapping[str, Any], what: str) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{what} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning-reg to open it."
        )
