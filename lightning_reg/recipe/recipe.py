"""Reading a recipe: its file, the files that it extends, and overrides. Nothing here needs torch."""

import inspect
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.core.shell import command_line
from lightning_reg.core.strength import strengths_of
from lightning_reg.recipe.yaml_text import MAX_DEPTH, dump_yaml, parse_yaml

MAX_BYTES = 1_000_000
MAX_EXTENDS = 32

COMMAND_LINE = "command line"
# In these a value that looks like a number, such as `out=001`, is still a name.
_TEXT_KEYS = re.compile(r"out|resume|extends|data\.(\w*path|target|text|group)|wandb\.(?!tags)\w+")

Tree = dict[str, Any]
# Settings from Python may hold a callback itself. It moves under this key when others set its attributes.
OBJECT = "object"


def is_object(value: Any) -> bool:
    return hasattr(value, "state_key") and not isinstance(value, type)


@dataclass
class Recipe:
    """Merged settings, and where each came from. A null that removed nothing stays, so that its name is checked."""

    name: str
    settings: Tree = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def merged(self, changes: Mapping[str, Any], origin: str = COMMAND_LINE) -> "Recipe":
        settings = merge(self.settings, changes)
        kept = {key: self.origins[key] for key in _keys(settings) if key in self.origins}
        return Recipe(self.name, settings, kept | dict.fromkeys(_keys(changes), origin))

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
        return dump_yaml(without_nulls(described(self.settings)))


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Tree:
    """Mappings merge, null removes, and any other value replaces. Neither argument is changed."""
    merged = dict(base)
    for key, value in changes.items():
        if value is None and merged.get(key) is not None:
            del merged[key]
        elif isinstance(value, Mapping):
            earlier = {OBJECT: merged[key]} if is_object(merged.get(key)) else merged.get(key)
            merged[key] = merge(earlier if isinstance(earlier, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def without_nulls(tree: Mapping[str, Any]) -> Tree:
    return {k: without_nulls(v) if isinstance(v, Mapping) else v for k, v in tree.items() if v is not None}


def described(value: Any, depth: int = 3) -> Any:
    """Return settings as plain data, to write and to compare. An object is described by its class and attributes."""
    if isinstance(value, Mapping):
        return {key: described(entry, depth) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [described(entry, depth) for entry in value]
    if type(value) in (int, float, str, bool, type(None)):
        return value
    if hasattr(value, "tolist"):
        return value.tolist() if math.prod(getattr(value, "shape", ())) <= 1000 else f"an array of {tuple(value.shape)}"
    if inspect.isfunction(value) and "<" in value.__qualname__:  # its name does not tell it from others
        code, captured = value.__code__, inspect.getclosurevars(value).nonlocals
        constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        parts = [code.co_code.hex(), code.co_names, constants, value.__defaults__, captured if depth > 0 else None]
        return f"{value.__module__}.{value.__qualname__} {zlib.crc32(repr(described(parts, depth - 1)).encode()):08x}"
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if not getattr(value, "__dict__", None) and type(value).__repr__ is not object.__repr__:
        return str(value)
    attributes = {name: entry for name, entry in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    attributes |= {name: getattr(value, name) for name in strengths_of(type(value))}
    return {"class_path": described(type(value))} | (described(attributes, depth - 1) if depth > 0 else {})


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
    return nested(key, text if is_text else parse_yaml(text, f"The value of {key}"))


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
    try:
        text = source.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{name} is not text in UTF-8. Save it with that encoding.") from None
    if overrides or "extends" in _read(source, name):
        text = "".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True))) + recipe.as_yaml()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text.replace(f"lightning-reg run {name}", command_line("lightning-reg", "run", path)))
    except FileExistsError:
        raise InputError(f"{str(path)!r} exists already. Give another destination.") from None
    return path


def _read(path: Path, label: str) -> Tree:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{label} is larger than {MAX_BYTES:,} bytes, the limit for a recipe.")
    tree = parse_yaml(path.read_bytes(), label)
    if not isinstance(tree, dict):
        raise InputError(f"{label} is not a recipe: it should hold settings such as `data:` and `model:`.")
    return tree


def _keys(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _keys(value, f"{prefix}{key}.")
