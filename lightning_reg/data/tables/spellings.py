"""Telling a slip in letter case from a difference that is meant."""

from collections import defaultdict
from collections.abc import Callable, Mapping

_COMMON_SHARE = 0.2  # of the usual spelling's count
_COMMON_COUNT = 5


def meant_spellings(counts: Mapping[str, int], key: Callable[[str], str]) -> list[str]:
    """Return spellings of one value that are each used throughout, as "AA" and "Aa" are, or else nothing.

    An occasional "Red" among "red" is a slip, unless the column would be left with a single value.
    """
    spellings = defaultdict(list)
    for text in sorted(counts, key=lambda text: -counts[text]):
        spellings[key(text)].append(text)
    spellings.pop("", None)
    for usual, *others in spellings.values():
        needed = 2 if len(spellings) == 1 else max(_COMMON_COUNT, _COMMON_SHARE * counts[usual])
        if common := [text for text in others if counts[text] >= needed and text.casefold() == usual.casefold()]:
            return [usual, *common]
    return []
