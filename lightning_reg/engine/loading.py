"""Keeping Lightning from unpickling a checkpoint in full, which 2.5 does with no argument to stop it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from inspect import signature
from typing import Any

from lightning.pytorch import LightningModule

from lightning_reg.engine.internals import class_only_method

_ALWAYS, _NEVER = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


@contextmanager
def plain_data_only() -> Iterator[None]:
    """Have `torch.load` act as with `weights_only=True`, whatever its caller asks for."""
    earlier = {name: os.environ.pop(name) for name in (_ALWAYS, _NEVER) if name in os.environ}
    os.environ[_ALWAYS] = "1"
    try:
        yield
    finally:
        os.environ.pop(_ALWAYS, None)
        os.environ.update(earlier)


class LoadsPlainData:
    """Gives `load_from_checkpoint` the `weights_only` argument of Lightning 2.6, and its default."""

    if "weights_only" not in signature(LightningModule.load_from_checkpoint).parameters:

        @class_only_method
        def load_from_checkpoint(cls, *args: Any, weights_only: bool | None = None, **kwargs: Any) -> Any:
            with nullcontext() if weights_only is False else plain_data_only():
                return super().load_from_checkpoint(*args, **kwargs)  # type: ignore[misc]
