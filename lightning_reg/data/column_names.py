"""The names that people and programs give to columns that name the rows."""

import re

_UNNAMED = re.compile(r"unnamed: ?\d+|__index_level_\d+__|\.\.\.\d+", re.IGNORECASE)
_THINGS = (
    "(account|case|client|customer|employee|item|line|member|object|order|passenger|patient|person|product|record|"
    "row|sample|serial|student|subject|transaction|user|s|sl|sr)"
)
_ID = re.compile(
    rf"(.+ )?(id|uid|uuid|guid|identifier)|id .+|index|idx|key|#|no|nr|row|serial|{_THINGS} ?(id|key|no|nr|num|number)"
)


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED.fullmatch(name))


def is_named_like_one(name: str) -> bool:
    """Take `PassengerId` and `user_id`, but not `humid` or `heat index`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+|#", name)
    return is_unnamed(name) or bool(_ID.fullmatch(" ".join(words).lower()))
