"""Answers on new data, from the delivered weights and the preprocessing that they were trained with."""

from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_reg.core.errors import InputError, first_line
from lightning_reg.data.encoder import Encoder
from lightning_reg.data.paths import UTF_8, Opening
from lightning_reg.diagnostics.uncertainty import mc_dropout
from lightning_reg.engine.randomness import seeded
from lightning_reg.recipe.entries import construct, imported
from lightning_reg.serve.predictions import Predictions, write_predictions
from lightning_reg.serve.stored import StoredModel

_ENCODERS = {
    "image": "image.encoder:ImageEncoder",
    "audio": "audio.encoder:AudioEncoder",
    "text": "text.tokenizer:TextEncoder",
    "corpus": "text.corpus:CorpusEncoder",
    "tabular": "tabular.encoder:TabularEncoder",
}


class Predictor:
    """What `load` returns.

    Attributes:
        module: The LightningModule, whose `model` is the bare net.
        classes: The class names, or None.
    """

    def __init__(self, stored: StoredModel, model: nn.Module | str | None, device: str | torch.device) -> None:
        if stored.data is None or stored.data["kind"] not in _ENCODERS:
            raise InputError("The checkpoint has no preprocessing: it was not trained on one of our DataModules.")
        encoder_class = resolve_name(f"lightning_reg.data.{_ENCODERS[stored.data['kind']]}")
        self.encoder: Encoder = encoder_class.from_stored(stored.data["encoder"])
        self.classes: list[str] | None = stored.data["classes"]
        if isinstance(model, str):
            outputs = stored.settings[stored.module_class.task_class.size_setting]
            supplied = {"num_classes": outputs, "num_outputs": outputs, **self.encoder.model_args()}
            model = construct(imported(model, "--model"), stored.settings.get("_own_model_args", {}), supplied)
        self.batch_size = int(np.clip(2**20 // self.encoder.example()[0].numel(), 16, 256))
        self.module = stored.build(model).to(_device(device))

    def predict(self, inputs: Any, **options: Any) -> Predictions:
        """Answer on a file, a folder, or a list of files, images, waveforms, strings or rows.

        The options are those of `stream`.
        """
        parts = list(self.stream(inputs, **options))
        if not parts:
            raise InputError("There are no inputs to predict.")
        return Predictions.joined(parts)

    __call__ = predict

    def stream(
        self,
        inputs: Any,
        *,
        samples: int | None = None,
        flip: bool = False,
        batch_size: int | None = None,
        encoding: str = UTF_8,
        sheet: str | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
    ) -> Iterator[Predictions]:
        """As `predict`, but a batch at a time, in constant memory.

        Args:
            samples: Passes of Monte Carlo dropout.
            flip: Average each image with its mirror image.
            encoding: Of a text file.
            sheet: The one sheet of a workbook to read.
            decimal: A table's decimal separator, where it is not training's and the file leaves it open.
            date_format: Likewise, for `strptime`.
        """
        if flip and self.encoder.kind != "image":
            raise InputError("Only images can be flipped.")
        if decimal not in (None, ".", ","):
            raise InputError(f"decimal: should be '.' or ',', got {decimal!r}.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size should be at least 1, got {batch_size}.")
        batches = self.encoder.batches(
            inputs, batch_size or self.batch_size, Opening(encoding, sheet, decimal, date_format)
        )
        for number, (names, x) in enumerate(batches):
            with torch.no_grad(), seeded(number, self.module.device):
                part = self._answer(x.to(self.module.device), samples, flip)
            part.identifiers = {name: np.array(cells, object) for name, cells in names.items()}
            part.file = part.identifiers.pop("file", None)
            yield part

    def _answer(self, x: Tensor, samples: int | None, flip: bool) -> Predictions:
        task = self.module.task

        def forward(batch: Tensor) -> Tensor:
            outputs = self.encoder.answering(batch, task.calibrated(self.module(batch)))
            if not flip:
                return outputs
            mirrored = task.calibrated(self.module(batch.flip(-1)))
            if task.has_classes:
                return torch.logaddexp(outputs.log_softmax(1), mirrored.log_softmax(1))
            return (outputs + mirrored) / 2

        spread = entropy = None
        if samples is None:
            mean = forward(x).softmax(dim=1) if task.has_classes else forward(x)
        else:
            sampled = mc_dropout(self.module, x, samples, softmax=task.has_classes, forward=forward)
            mean, spread = sampled.mean, sampled.std.cpu().numpy()
            entropy = None if sampled.entropy is None else sampled.entropy.cpu().numpy()
        answers = task.answers(mean.cpu().numpy(), spread, self.classes or self.encoder.output_names())
        return Predictions(None, entropy=entropy, **vars(answers))

    def write_csv(
        self, inputs: Any, out: str | Path, *, probabilities: bool = False, force: bool = False, **options: Any
    ) -> int:
        """Stream the answers into a file, which appears only once it is complete, and return their number.

        An existing file is replaced only if it holds earlier predictions and nothing else, or with `force`.
        """
        path = Path(out).expanduser()
        source = Path(inputs).expanduser() if isinstance(inputs, str | Path) else None
        if source and source.exists() and path.exists() and path.samefile(source):
            raise InputError(f"{str(out)!r} is the input. Write the predictions to another file.")
        return write_predictions(self.stream(inputs, **options), path, self.classes if probabilities else None, force)


def _device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {str(name)!r} cannot be used: {first_line(error)[:100]}") from None


def load(path: str | Path, *, model: nn.Module | str | None = None, device: str | torch.device = "auto") -> Predictor:
    """Open a run's folder, a checkpoint or an export. The training data is not needed, and no stored code is run.

    Args:
        model: If the run trained your own net: that net, or the import path of what makes it.
    """
    return Predictor(StoredModel.open(path), model, device)
