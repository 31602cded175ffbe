"""Calibrating and scoring the weights that a fit delivered."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_reg.data.base import DataModule
from lightning_reg.diagnostics.calibration import fit_temperature
from lightning_reg.modules.base import LitModule


@dataclass
class Evaluation:
    scores: dict[str, float] = field(default_factory=dict)
    # Of the test split, or else of validation, before calibration. A language model's would fill the memory.
    outputs: Tensor | None = None
    targets: Tensor | None = None


def evaluate(module: LitModule, data: DataModule[Any], calibrate: bool, test: bool = True) -> Evaluation:
    """Score validation as training did, fit the temperature on it, and score the test split with that."""
    result = Evaluation()
    calibrate = calibrate and "temperature" in module.hparams
    for split in ("val", "test") if test and len(data.splits["test"]) else ("val",):
        pairs: Any = module.outputs(data.loader(split, alone=True))
        if data.encoder.kind != "corpus":
            pairs = [tuple(torch.cat(parts) for parts in zip(*pairs, strict=True))]
            result.outputs, result.targets = (tensor.cpu() for tensor in pairs[0])
        scores = module.score(pairs, for_test=split == "test")
        if calibrate and split == "val" and pairs[0][0].isfinite().all():
            module.hparams["temperature"] = result.scores["temperature"] = fit_temperature(*pairs[0])
        elif calibrate:
            before = {f"{name}_uncalibrated": scores[name] for name in ("loss", "ece")}
            scores = module.score([(module.calibrated(pairs[0][0]), pairs[0][1])], for_test=split == "test") | before
        result.scores |= {f"{split}_{name}": value for name, value in scores.items()}
    return result
