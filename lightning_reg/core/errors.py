"""The errors and the warning that are addressed to users."""

import difflib
import sys
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave cannot be used. The command prints the message without a traceback."""


class ArgumentError(InputError):
    """An argument with a wrong value. `name` lets a recipe point at the setting that it came from."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


class RunError(RuntimeError):
    """A run could not go on. The message says why, and what to do."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class RegularizationWarning(UserWarning):
    """A setting works, but probably not as intended."""


def first_line(error: BaseException) -> str:
    """Return the part of another library's error that fits into a message of ours."""
    return str(error).strip().partition("\n")[0]


def system_fault(error: OSError) -> str:
    """Return a sentence such as "'run/last.ckpt': No space left on device."."""
    if not error.filename:
        return f"{error.strerror or error}."
    may_be_open = isinstance(error, PermissionError) and sys.platform == "win32"
    return f"{str(error.filename)!r}: {error.strerror}." + (
        " If a program has it open, close it." if may_be_open else ""
    )


def suggest(name: str, choices: Iterable[str], list_all: bool = True) -> str:
    """Return a sentence that points from a wrong name to the nearest valid one, or lists the valid ones."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not list_all:
        return ""
    return f"Choose from: {', '.join(choices[:20])}{', …' if len(choices) > 20 else '.'}"
