"""Opening checkpoints and exports, without running anything that they name."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_reg.core.errors import InputError
from lightning_reg.core.files import check_intact, checksum
from lightning_reg.core.folder import RunFolder, read_json
from lightning_reg.core.formats import CHECKPOINT_KEY, check_version
from lightning_reg.modules.base import LitModule
from lightning_reg.modules.by_task import MODULES
from lightning_reg.nn.dropout import find_dropout

DESCRIPTION_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"

_MODULES = {module.__name__: module for module in MODULES.values()}
# Arguments with which timm would open another file or address.
_FETCHING_ARGUMENTS = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}


def read_checkpoint(path: Path) -> dict[str, Any]:
    check_intact(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{str(path)!r} holds more than plain data, so it was not opened.") from None
    except (RuntimeError, EOFError, ValueError):
        raise InputError(f"{str(path)!r} is damaged. Restore it from a copy.") from None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint.get(CHECKPOINT_KEY, {}):
        raise InputError(f"{str(path)!r} is not a checkpoint of one of lightning_reg's modules.")
    check_version(checkpoint[CHECKPOINT_KEY], repr(str(path)))
    return checkpoint


@dataclass
class StoredModel:
    module: str
    settings: dict[str, Any]
    dropout: dict[str, float]
    data: dict[str, Any] | None  # a DataModule's state: the preprocessing and the class names
    weights: dict[str, Tensor]  # of the bare net

    @classmethod
    def open(cls, path: str | Path) -> "StoredModel":
        """Read a run's folder, a checkpoint, or an export's folder."""
        path = Path(path).expanduser()
        if (path / DESCRIPTION_FILE).is_file():
            return cls._from_export(path)
        file = RunFolder(path).best if path.is_dir() else path
        if not file.is_file():
            raise InputError(
                f"{str(path)!r} is not a checkpoint, an export, or the folder of a run that has saved one."
            )
        return cls.from_checkpoint(read_checkpoint(file))

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> "StoredModel":
        ours = checkpoint[CHECKPOINT_KEY]
        if "module" not in ours:
            raise InputError("The checkpoint is of your own LightningModule. Open it with its `load_from_checkpoint`.")
        data = next((value for value in checkpoint.values() if isinstance(value, dict) and "encoder" in value), None)
        weights = {name.removeprefix("model."): value for name, value in checkpoint["state_dict"].items()}
        return cls(ours["module"], checkpoint["hyper_parameters"], ours["dropout"], data, weights)

    @classmethod
    def _from_export(cls, folder: Path) -> "StoredModel":
        description = read_json(folder / DESCRIPTION_FILE)
        # An export of format 1 has no checksum.
        if "checksum" in description and description["checksum"] != checksum(folder / WEIGHTS_FILE):
            raise InputError(f"{str(folder / WEIGHTS_FILE)!r} is damaged, or was changed. Export the model again.")
        try:
            fields = (description[name] for name in ("module", "settings", "dropout", "data"))
            return cls(*fields, load_file(folder / WEIGHTS_FILE))  # type: ignore[call-arg]
        except (SafetensorError, KeyError) as error:
            raise InputError(f"The export {str(folder)!r} is damaged: {error}") from None

    @property
    def module_class(self) -> type[LitModule]:
        if self.module not in _MODULES:
            raise InputError(f"The stored module {self.module!r} is not one of {', '.join(_MODULES)}.")
        return _MODULES[self.module]

    def build(self, model: nn.Module | None = None) -> LitModule:
        """Return the module on the CPU, in evaluation mode. `model` is the net, if it was the user's own."""
        settings = {name: value for name, value in self.settings.items() if name[0] != "_" and name != "pretrained"}
        if model is not None:
            settings |= {"model": model, "model_args": None}
        elif "model" not in settings:
            raise InputError(
                "The run trained your own nn.Module, whose code is not stored. Pass it as `model=`, or to the "
                "command as `--model IMPORT.PATH`."
            )
        elif settings["model_args"]:
            settings["model_args"] = {k: v for k, v in settings["model_args"].items() if k not in _FETCHING_ARGUMENTS}
        with torch.random.fork_rng(devices=[]):
            module = self.module_class(**settings)
        try:
            module.model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise InputError(f"The stored weights do not fit the model: {' '.join(str(error).split())[:300]}") from None
        for name, site in find_dropout(module).items():
            site.set(self.dropout.get(name, site.rate))
        return module.eval()
