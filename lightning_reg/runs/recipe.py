"""Reading a recipe: its file, the files that it extends, and overrides. Nothing here needs torch."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from lightning_reg.errors import ArgumentError, InputError, suggest

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
MAX_EXTENDS = 32

COMMAND_LINE = "command line"
# In these a value that looks like a number, such as `out=001`, is still a name.
_TEXT_KEYS = re.compile(r"out|resume|extends|data\.(\w*path|target|text|group)|wandb\.(?!tags)\w+")

Tree = dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number and a date as text, and refuses what YAML would let pass silently."""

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


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


@dataclass
class Recipe:
    """Merged settings, and where each came from. A null that removed nothing stays, so that its name is checked."""

    name: str
    settings: Tree = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def merged(self, changes: Mapping[str, Any], origin: str = COMMAND_LINE) -> "Recipe":
        origins = self.origins | dict.fromkeys(_keys(changes), origin)
        return Recipe(self.name, merge(self.settings, changes), origins)

    def overridden(self, overrides: Iterable[str]) -> "Recipe":
        recipe = self
        for override in overrides:
            recipe = recipe.merged(parse_override(override))
        return recipe

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.settings
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def section(self, key: str) -> Tree:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, f"should be a mapping of settings, or null to remove it; got {value!r}.")
        return dict(value)

    def error(self, key: str, problem: str) -> InputError:
        origin = self.origins.get(key)
        return InputError(f"{key}: {problem}" + (f" ({origin})" if origin else ""))

    @contextmanager
    def blame(self, section: str, renamed: Mapping[str, str] | None = None) -> Iterator[None]:
        """Turn a complaint about an argument into one about the setting that it came from."""
        try:
            yield
        except ArgumentError as error:
            key = (renamed or {}).get(error.name, f"{section}.{error.name}".lstrip("."))
            raise self.error(key, error.problem) from None

    def as_yaml(self) -> str:
        return yaml.dump(without_nulls(self.settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Tree:
    """Mappings merge, null removes, and any other value replaces. Neither argument is changed."""
    merged = dict(base)
    for key, value in changes.items():
        if value is None and merged.get(key) is not None:
            del merged[key]
        elif isinstance(value, Mapping):
            merged[key] = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
        else:
            merged[key] = value
    return merged


def without_nulls(tree: Mapping[str, Any]) -> Tree:
    return {k: without_nulls(v) if isinstance(v, Mapping) else v for k, v in tree.items() if v is not None}


def nested(key: str, value: Any) -> Tree:
    head, _, rest = key.partition(".")
    return {head: nested(rest, value) if rest else value}


def parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")) or key.count(".") >= MAX_DEPTH:
        raise InputError(f"{override[:80]!r} is not an override. Write key=value, as in trainer.max_epochs=10.")
    if not text:
        raise InputError(f"{key}: has no value. Write {key}=null to remove it.")
    is_text = _TEXT_KEYS.fullmatch(key) and text != "null"
    return nested(key, text if is_text else _parse(text, f"The value of {key}"))


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # Inside the package once it is installed, and beside it in a checkout.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def find_recipe(name: str, beside: Path = Path()) -> Path:
    """Return the file for a bundled name, or for a path from the folder `beside`."""
    bundled = bundled_recipes()
    if name in bundled:
        return bundled[name]
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix in (".yaml", ".yml") or len(Path(name).parts) > 1 or path.is_dir():
        raise InputError(f"There is no recipe file {str(path)!r}.")
    local = [file.name for file in beside.glob("*.y*ml")]
    raise InputError(f"There is no recipe named {name!r}. {suggest(name, [*bundled, *local])}")


def load_recipe(name: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """Return a bundled recipe or a file, with all that it extends and `key=value` overrides merged in."""
    chain: dict[Path, tuple[str, Tree]] = {}
    path: Path | None = find_recipe(str(name))
    while path is not None:
        label = path.name if path in bundled_recipes().values() else str(path)
        if path.resolve() in chain:
            raise InputError(
                f"extends: these recipes form a cycle: {' → '.join(seen for seen, _ in chain.values())} → {label}."
            )
        if len(chain) == MAX_EXTENDS:
            raise InputError(f"extends: more than {MAX_EXTENDS} recipes extend each other, which is the limit.")
        tree = _read(path, label)
        chain[path.resolve()] = label, tree
        parent = tree.pop("extends", None)
        try:
            path = None if parent is None else find_recipe(str(parent), path.parent)
        except InputError as error:
            raise InputError(f"extends: {error} ({label})") from None
    recipe = Recipe(Path(name).stem)
    for label, tree in reversed(chain.values()):
        recipe = recipe.merged(tree, label)
    return recipe.overridden(overrides)


def copy_recipe(name: str, destination: str | None, overrides: Sequence[str] = ()) -> Path:
    """Write a recipe to a new file, complete, so that every setting is there to edit."""
    source, recipe = find_recipe(name), load_recipe(name, overrides)
    path = Path(destination or ".").expanduser()
    path = path / source.name if path.is_dir() else path
    text = source.read_text(encoding="utf-8-sig")
    if overrides or "extends" in _read(source, name):
        text = "".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True))) + recipe.as_yaml()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text.replace(f"lightning-reg run {name}", f"lightning-reg run {path}"))
    except FileExistsError:
        raise InputError(f"{str(path)!r} exists already. Give another destination.") from None
    return path


def _read(path: Path, label: str) -> Tree:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{label} is larger than {MAX_BYTES:,} bytes, the limit for a recipe.")
    tree = _parse(path.read_bytes(), label)
    if not isinstance(tree, dict):
        raise InputError(f"{label} is not a recipe: it should hold settings such as `data:` and `model:`.")
    return tree


def _parse(text: str | bytes, label: str) -> Any:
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


def _keys(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _keys(value, f"{prefix}{key}.")
