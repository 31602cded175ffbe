"""Commands that users paste into their shell."""

import re
import shlex
import sys

_PLAIN_ON_WINDOWS = re.compile(r"[\w\\/:.=+-]+")
_SPECIAL_IN_POWERSHELL = re.compile(r'[$`"“”„]')  # inside double quotes


def command_line(*words: object) -> str:
    """Return a command for this system's shell, in which each word stays one word and is not expanded."""
    if sys.platform == "win32":
        return " ".join(_for_windows(str(word)) for word in words)
    return shlex.join(map(str, words))


def _for_windows(word: str) -> str:
    """Double quotes suit PowerShell and cmd. Where the two differ, this follows PowerShell."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return '"' + _SPECIAL_IN_POWERSHELL.sub(r"`\g<0>", word) + '"'
