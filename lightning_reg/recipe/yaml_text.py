"""YAML as recipes read and write it."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from lightning_reg.core.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number and a date or a time as text, and refuses what YAML would let pass silently."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                if value.tag.endswith(":null") and not value.value:
                    problem = f"{key.value!r} has no value. Write {{}} for its defaults, or null to remove it"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_int_or_time(self, node: Any) -> Any:
        return node.value if ":" in node.value else self.construct_yaml_int(node)  # YAML would read 1:30 as 90


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int_or_time)


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str | bytes, label: str) -> Any:
    try:
        _check_size(yaml.parse(text, _Loader), label)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise InputError(f"{label}{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{label} is not text in UTF-8. Save it with that encoding.") from None


def _check_size(events: Iterable[Any], label: str) -> None:
    """Refuse deep nesting, and aliases that multiply, before anything is built."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(f"{label} passes the limits for a recipe: {MAX_DEPTH} levels and {MAX_VALUES:,} values.")
