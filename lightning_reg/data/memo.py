"""Reading data once for many runs.

It is off unless a study turns it on: a DataModule that is made later must see the files as they are then.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_study: Hashable | None = None
_results: dict[Hashable, Any] = {}


def remember_for(study: Hashable | None) -> None:
    """Keep what is read from now on, until this is called with another value. None keeps nothing."""
    global _study
    if study != _study:
        _results.clear()
    _study = study


def remembered(function: Callable[..., T], *arguments: Any) -> T:
    if _study is None:
        return function(*arguments)
    key = (function, *(a.tobytes() if isinstance(a, np.ndarray) else a for a in arguments))
    if key not in _results:
        _results[key] = function(*arguments)
    return _results[key]
