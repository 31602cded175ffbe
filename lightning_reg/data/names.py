"""Reading the names of columns and folders."""

import re

_UNNAMED = re.compile(r"unnamed: ?\d+|__index_level_\d+__|\.\.\.\d+", re.IGNORECASE)
_THINGS = (
    "(account|case|client|cust|customer|employee|invoice|item|line|member|object|order|passenger|patient|person|product|record|"
    "row|sample|serial|student|subject|transaction|user|s|sl|sr)"
)
_ID = re.compile(
    r"(.+ )?(id( .+)?|uid|uuid|guid|identifier)|index|idx|key|#|no|nr|row|rownames?|serial"
    rf"|{_THINGS} ?(id|key|no|nr|num|number)"
)


def words_in(name: str) -> list[str]:
    """Split `trainSet2`, `train_set_2` and `Train Set 2` alike."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+|#", name)]


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED.fullmatch(name))


def is_named_like_an_id(name: str) -> bool:
    """Take `PassengerId` and `user_id`, but not `humid` or `heat index`."""
    return is_unnamed(name) or bool(_ID.fullmatch(" ".join(words_in(name))))
