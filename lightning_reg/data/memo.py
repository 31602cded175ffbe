"""Reading data once for many runs.

It is off unless a study turns it on: a DataModule that is made later must see the files as they are then.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lightning_reg.data.notes import note, taking_notes

_MOST_RESULTS = 32  # enough for the splits of a few seeds or folds

_study: Hashable | None = None
_results: dict[Hashable, tuple[Any, list[str], Any]] = {}


def remember_for(study: Hashable | None) -> None:
    """Keep what is read from now on, until this is called with another value. None keeps nothing."""
    global _study
    if study != _study:
        _results.clear()
    _study = study


def remembered[T](function: Callable[..., T], *arguments: Any) -> T:
    if _study is None:
        return function(*arguments)
    key = _key((function, *arguments))
    if key not in _results:
        with taking_notes([]) as notes:
            # The arguments are held too, so that no other object can take over an identity in the key.
            _results[key] = function(*arguments), notes, arguments
    result, notes, _ = _results[key] = _results.pop(key)
    for sentence in notes:
        note(sentence)
    if len(_results) > _MOST_RESULTS:
        del _results[next(iter(_results))]
    return result


def _key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if type(value) in (list, tuple, dict):
        return tuple(map(_key, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Hashable):
        return value
    return _key(vars(value)) if dataclasses.is_dataclass(value) else id(value)
