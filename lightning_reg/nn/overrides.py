"""Changing a user's objects for a while, and putting them back exactly."""

from collections.abc import Callable
from typing import Any


class Overrides:
    """Attributes set on instances, with what they replaced. It pickles along with them."""

    def __init__(self) -> None:
        self._undo: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = name in vars(owner) or name in getattr(owner, "_modules", {})
        self.callback(_restore, owner, name, own, getattr(owner, name) if own else None)
        setattr(owner, name, value)

    def callback(self, function: Callable[..., None], *arguments: Any) -> None:
        self._undo.append((function, arguments))

    def undo(self) -> None:
        while self._undo:
            function, arguments = self._undo.pop()
            function(*arguments)

    def __enter__(self) -> "Overrides":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _restore(owner: Any, name: str, own: bool, before: Any) -> None:
    if not own or before is None:  # an empty slot is a plain attribute, not a submodule
        delattr(owner, name)
    if own:
        setattr(owner, name, before)
