"""Calibrating and scoring the weights that a fit delivered."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_reg.data.base import DataModule
from lightning_reg.modules.base import LitModule


@dataclass
class Evaluation:
    scores: dict[str, float] = field(default_factory=dict)
    calibration: dict[str, float] = field(default_factory=dict)  # the settings that it changed
    # Of the test split, or else of validation, before calibration. A language model's would fill the memory.
    outputs: Tensor | None = None
    targets: Tensor | None = None


def evaluate(module: LitModule, data: DataModule[Any], calibrate: bool, test: bool = True) -> Evaluation:
    """Score validation as training did, fit the temperature on it, and score the test split with that."""
    result = Evaluation()
    for split in ("val", "test") if test and len(data.splits["test"]) else ("val",):
        pairs: Any = module.outputs(data.loader(split, alone=True))
        if module.task.keeps_outputs:
            pairs = [tuple(torch.cat(parts) for parts in zip(*pairs, strict=True))]
            result.outputs, result.targets = (tensor.cpu() for tensor in pairs[0])
        scores = module.score(pairs, for_test=split == "test")
        if split == "val" and calibrate and module.task.keeps_outputs and pairs[0][0].isfinite().all():
            result.calibration = module.task.calibrate(*pairs[0])
            result.scores |= result.calibration
        elif result.calibration:
            before = {f"{name}_uncalibrated": scores[name] for name in ("loss", "ece") if name in scores}
            scores = module.score([(module.calibrated(pairs[0][0]), pairs[0][1])], for_test=True) | before
        result.scores |= {f"{split}_{name}": value for name, value in scores.items()}
    return result
