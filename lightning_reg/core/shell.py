"""Commands that users paste into their shell."""

import re
import shlex
import sys

_PLAIN_ON_WINDOWS = re.compile(r"[\w\\/:.=+-]+")
# One of the two shells would expand these inside double quotes, or end the quotes at them.
_EXPANDED_ON_WINDOWS = re.compile(r'[$`%"“”„]')
_SINGLE_QUOTES = re.compile(r"['‘’‚‛]")


def command_line(*words: object) -> str:
    """Return a command for this system's shell, in which each word stays one word and is not expanded."""
    if sys.platform == "win32":
        return " ".join(_for_windows(str(word)) for word in words)
    return shlex.join(map(str, words))


def _for_windows(word: str) -> str:
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if _EXPANDED_ON_WINDOWS.search(word):  # no form suits both shells, and PowerShell is the usual one
        return "'" + _SINGLE_QUOTES.sub(r"\g<0>\g<0>", word) + "'"
    trailing_backslashes = len(word) - len(word.rstrip("\\"))  # which would escape the closing quote
    return '"' + word + "\\" * trailing_backslashes + '"'
