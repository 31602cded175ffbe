"""The progress bar of the commands."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(**arguments: Any) -> tqdm:
    """In a log file a bar would be thousands of lines, so there it is redrawn rarely."""
    return tqdm(dynamic_ncols=True, mininterval=0.2 if sys.stderr.isatty() else 30, **arguments)
