"""What the package imports is what pyproject.toml declares."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PROVIDERS = packages_distributions()


def names(requirements):
    return {re.sub(r"[_.]", "-", re.match(r"[\w.-]+", line)[0]).lower() for line in requirements}


def is_declared(module, requirements):
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package == "lightning_reg":
        return True
    return bool(names(PROVIDERS.get(package, [])) & names(requirements))


def imports(path):
    """Yield each module that a file imports, with the extra that it names for it, or None."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, None) for alias in aliases)
            case ast.ImportFrom(module=module, level=0):
                yield module, None
            case ast.Call(func=ast.Name("import_module"), args=[ast.Constant(module)]):
                yield module, None
            case ast.Call(func=ast.Name("require"), args=[ast.Constant(module), ast.Constant(extra)]):
                yield module, extra


def test_every_import_is_a_dependency_or_asks_for_its_extra():
    found = {pair for path in (ROOT / "lightning_reg").rglob("*.py") for pair in imports(path)}
    assert {("torch", None), ("transformers", "text")} <= found
    declared = PROJECT["optional-dependencies"] | {None: PROJECT["dependencies"]}
    assert {module for module, extra in found if not is_declared(module, declared[extra])} == set()
