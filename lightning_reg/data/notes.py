"""What users have to know about their data, such as rows that are left out. A run repeats it when it ends."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_MOST_LISTED = 8

_notebooks: ContextVar[tuple[list[str], ...]] = ContextVar("notebooks", default=())


def note(sentence: str) -> None:
    """Warn now, and keep the sentence for whoever is taking notes."""
    unaware = [notebook for notebook in _notebooks.get() if sentence not in notebook]
    if len(unaware) == len(_notebooks.get()):
        warnings.warn(sentence, stacklevel=1)
    for notebook in unaware:
        notebook.append(sentence)


@contextmanager
def taking_notes(notebook: list[str]) -> Iterator[list[str]]:
    others = tuple(other for other in _notebooks.get() if other is not notebook)
    token = _notebooks.set((*others, notebook))
    try:
        yield notebook
    finally:
        _notebooks.reset(token)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")
