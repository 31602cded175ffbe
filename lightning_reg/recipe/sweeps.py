"""Settings as a W&B sweep writes them. Nothing here needs torch or wandb."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from lightning_reg.recipe.recipe import Tree, merge


def as_override(word: str) -> str:
    """Turn an agent's `--key=value`, whose value is as Python prints it, into an override. Other words stay."""
    if not (match := re.fullmatch(r"--(\w[^=]*)=(.*)", word, re.DOTALL)):
        return word
    key, text = match.groups()
    try:
        value = ast.literal_eval(text)
        if value is None or isinstance(value, list | dict):  # YAML would read None as text
            text = json.dumps(value, ensure_ascii=False)
    except (ValueError, SyntaxError, TypeError):  # plain text, which an agent does not quote
        pass
    return f"{key}={text}"


def not_in(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Tree:
    """Return the settings that a W&B config lacks, in a form that replaces none of its keys.

    W&B shows `{"optimizer.lr": 1}` and `{"optimizer": {"lr": 1}}` alike, and a sweep may use either.
    """
    taken = [f"{_dotted(path)}." for path, _ in _leaves(config)]
    missing: Tree = {}
    for path, value in _leaves(settings):
        name = _dotted(path)
        if any(f"{name}.".startswith(other) or other.startswith(f"{name}.") for other in taken):
            continue
        keys = (name,) if path[0] in config else path
        missing = merge(missing, reduce(lambda inner, key: {key: inner}, reversed(keys), value))
    return missing


def differences(config: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Name the settings for which a W&B config shows another value, as when swept values never reach the recipe."""
    shown = {_dotted(path): value for path, value in _leaves(config)}
    used = {_dotted(path): value for path, value in _leaves(settings)}
    return [f"{key}={used[key]}, not {shown[key]}" for key in used if shown.get(key, used[key]) != used[key]]


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _leaves(tree: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value
