"""Calibrating and scoring the weights that a fit delivered."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_reg.data.base import DataModule
from lightning_reg.functional.losses import in_parts
from lightning_reg.modules.base import LitModule

_MOST_OUTPUTS_KEPT = 2**23


@dataclass
class Evaluation:
    scores: dict[str, float] = field(default_factory=dict)
    calibration: dict[str, float] = field(default_factory=dict)  # the settings that it changed
    # Of the test split, or else of validation, before calibration: all, or an even sample. None for a language model.
    outputs: Tensor | None = None
    targets: Tensor | None = None


def evaluate(module: LitModule, data: DataModule[Any], calibrate: bool, test: bool = True) -> Evaluation:
    """Score validation as training did, fit the temperature on it, and score the test split with that."""
    result = Evaluation()
    for split in ("val", "test") if test and len(data.splits["test"]) else ("val",):
        answers = _Answers(module, data, split)
        scores = module.score(answers, for_test=split == "test")
        if answers.kept:
            result.outputs, result.targets = (tensor.cpu() for tensor in answers.kept)
        if split == "val" and calibrate and answers.kept and answers.kept[0].isfinite().all():
            result.calibration = module.task.calibrate(*answers.kept)
            result.scores |= result.calibration
        elif result.calibration:
            before = {f"{name}_uncalibrated": scores[name] for name in ("loss", "ece") if name in scores}
            calibrated = ((module.calibrated(outputs), targets) for outputs, targets in answers)
            scores = module.score(calibrated, for_test=True) | before
        result.scores |= {f"{split}_{name}": value for name, value in scores.items()}
    return result


class _Answers:
    """A split's outputs and targets. With thousands of classes only an even sample is kept, and the net runs again."""

    def __init__(self, module: LitModule, data: DataModule[Any], split: str) -> None:
        self._module, self._loader = module, data.loader(split, alone=True)
        self.kept: tuple[Tensor, Tensor] | None = None
        self._stride = math.ceil(len(data.splits[split]) * data.num_outputs / _MOST_OUTPUTS_KEPT)
        if module.task.keeps_outputs:
            seen, parts = 0, []
            for pair in module.outputs(self._loader):
                parts.append([tensor[-seen % self._stride :: self._stride].clone() for tensor in pair])
                seen += len(pair[0])
            self.kept = torch.cat([outputs for outputs, _ in parts]), torch.cat([targets for _, targets in parts])

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return in_parts(*self.kept) if self.kept and self._stride == 1 else self._module.outputs(self._loader)
