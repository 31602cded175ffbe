"""A model in forms that need no lightning_reg. Each is read back and checked before it is kept."""

import copy
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from lightning_reg.core.errors import InputError, RunError, first_line
from lightning_reg.core.extras import require
from lightning_reg.core.files import checksum, locked_output, move, write_bytes
from lightning_reg.core.folder import write_json
from lightning_reg.modules.base import LitModule
from lightning_reg.serve.predictor import Predictor
from lightning_reg.serve.stored import DESCRIPTION_FILE, WEIGHTS_FILE, StoredModel


class _Program(nn.Module):
    """The net, with the temperature or the target's units folded in."""

    def __init__(self, module: LitModule) -> None:
        super().__init__()
        self.model = copy.deepcopy(module.model).to(memory_format=torch.contiguous_format)
        self.widens_grey = getattr(module, "expects_colour", False)
        self.task = module.task

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.model(x.expand(-1, 3, -1, -1) if self.widens_grey and x.ndim == 4 else x)
        return self.task.calibrated(self.task.in_units(outputs))


def _first_cause(error: BaseException) -> str:
    """The outer errors of the ONNX exporter are the same coloured advice for every net."""
    return _first_cause(error.__cause__) if error.__cause__ else first_line(error)


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{str(folder)!r} exists and is not empty. Choose another folder with --out.")


def export(
    path: str | Path, out: str | Path | None = None, *, onnx: bool = False, model: nn.Module | str | None = None
) -> Path:
    """Write `model.safetensors`, `model.json`, `model.pt2` and, if asked, `model.onnx` into a new folder.

    Args:
        path: A run's folder, a checkpoint or an export.
        out: By default `export/` beside the checkpoint.
        model: As for `load`.
    """
    source = Path(path).expanduser()
    folder = Path(out).expanduser() if out else (source if source.is_dir() else source.parent) / "export"
    stored = StoredModel.open(source)
    _require_empty(folder)
    runtime = onnx and require("onnxscript", "onnx") and require("onnxruntime", "onnx")
    predictor = Predictor(stored, model, "cpu")
    module, example = predictor.module, predictor.encoder.example()
    # Of another size than the example, in every dimension that is free.
    is_text = not example.is_floating_point()
    probe = torch.cat([example, example.roll(1, -1)[:1]])
    probe = probe[:, :-1] if is_text and probe.shape[1] > 2 else probe
    with torch.no_grad():
        expected = module.calibrated(module(probe))

    def check(name: str, run: Callable[[Tensor], Any]) -> None:
        with torch.no_grad():
            gap = float((torch.as_tensor(run(probe)) - expected).abs().max())
        if not gap <= 1e-3 * max(1.0, float(expected.abs().max())):
            raise RunError(f"{name} differs from the original by {gap:.2g}, so nothing was exported.")

    with locked_output(folder), tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
        _require_empty(folder)  # another command may have ended meanwhile
        partial = Path(scratch, "export")
        partial.mkdir()
        # Tied weights are written under each of their names, as a bare `load_state_dict` expects.
        weights = {
            name: value.clone(memory_format=torch.contiguous_format)
            for name, value in module.model.state_dict().items()
        }
        # Through memory, because these libraries answer a full disk with errors of their own, or abort.
        write_bytes(partial / WEIGHTS_FILE, save(weights))
        description = {name: value for name, value in vars(stored).items() if name != "weights"}
        write_json(partial / DESCRIPTION_FILE, description | {"checksum": checksum(partial / WEIGHTS_FILE)})
        again = Predictor(
            StoredModel.open(partial), None if model is None else copy.deepcopy(module.model), "cpu"
        ).module
        check(WEIGHTS_FILE, lambda x: again.calibrated(again(x)))

        free = dict.fromkeys(range(2 if is_text else 1), torch.export.Dim.AUTO)
        try:
            program = torch.export.export(_Program(module).eval(), (example,), dynamic_shapes=(free,))
            torch.export.save(program, archive := io.BytesIO())
            write_bytes(partial / "model.pt2", archive.getvalue())
            if runtime:
                torch.onnx.export(
                    program,
                    (),
                    partial / "model.onnx",
                    input_names=["input"],
                    output_names=["output"],
                    verbose=False,
                    external_data=False,
                )
        except OSError:
            raise
        except Exception as error:  # the exporters have many kinds, with no common base
            raise RunError(f"torch cannot export this net: {_first_cause(error)}") from error
        check("model.pt2", torch.export.load(partial / "model.pt2").module())
        if runtime:
            session = runtime.InferenceSession(str(partial / "model.onnx"), providers=["CPUExecutionProvider"])
            check("model.onnx", lambda x: session.run(None, {"input": x.numpy()})[0])
        if folder.exists():  # Windows replaces no folder, not even an empty one
            folder.rmdir()
        move(partial, folder)
    return folder
