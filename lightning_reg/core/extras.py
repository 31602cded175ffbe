"""Optional dependencies."""

from importlib import import_module
from typing import Any

from lightning_reg.core.errors import InputError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, from the {extra!r} extra. "
            f'In lightning_reg\'s folder, run: pip install ".[{extra}]"'
        ) from None
