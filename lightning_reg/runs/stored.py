"""Opening checkpoints, without running anything that they name."""

import pickle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from lightning_reg.errors import InputError
from lightning_reg.formats import CHECKPOINT_KEY, check_version
from lightning_reg.modules.base import LitModule

MODULES = ("LitClassifier", "LitRegressor", "LitLanguageModel")


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{str(path)!r} is not a checkpoint of plain data, and was not opened.") from None
    except (RuntimeError, EOFError, OSError, IndexError, KeyError, ValueError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise InputError(
            f"{str(path)!r} is damaged or cut short. Restore it from a copy, or train again."
        ) from None
    if not isinstance(checkpoint, dict) or "module" not in checkpoint.get(CHECKPOINT_KEY, {}):
        raise InputError(f"{str(path)!r} is not a checkpoint of one of lightning_reg's modules.")
    check_version(checkpoint[CHECKPOINT_KEY], repr(str(path)))
    return checkpoint


def rebuild_module(
    kind: str, settings: dict[str, Any], weights: dict[str, Any], model: nn.Module | None = None
) -> LitModule:
    """Make a module from stored settings, on the CPU and in evaluation mode."""
    if kind not in MODULES:
        raise InputError(f"The stored module {kind!r} is not one of {', '.join(MODULES)}.")
    settings = {
        name: value for name, value in settings.items() if not name.startswith("_") and name != "pretrained"
    }
    if model is not None:
        settings |= {"model": model, "model_args": None}
    elif "model" not in settings:
        raise InputError(
            "The run trained your own nn.Module, whose code is not stored. Pass it as `model=`, or to the command "
            "as `--model IMPORT.PATH`."
        )
    with torch.random.fork_rng(devices=[]):
        module = resolve_name(f"lightning_reg:{kind}")(**settings)
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The stored weights do not fit the model: {' '.join(str(error).split())[:300]}"
        ) from None
    return module.eval()
