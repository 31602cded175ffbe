"""Calibrating and scoring the weights that a fit delivered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_reg.data.base import DataModule
from lightning_reg.functional.losses import in_parts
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
        pairs = module.outputs(data.loader(split, alone=True))
        if not module.task.keeps_outputs:
            scores = module.score(pairs, for_test=split == "test")
        else:
            outputs, targets = _gathered(pairs, len(data.splits[split]))
            result.outputs, result.targets = outputs.cpu(), targets.cpu()
            scores = module.score(in_parts(outputs, targets), for_test=split == "test")
            if split == "val" and calibrate and all(part.isfinite().all() for part, _ in in_parts(outputs, targets)):
                result.calibration = module.task.calibrate(outputs, targets)
                result.scores |= result.calibration
            elif result.calibration:
                before = {f"{name}_uncalibrated": scores[name] for name in ("loss", "ece") if name in scores}
                calibrated = ((module.calibrated(part), own) for part, own in in_parts(outputs, targets))
                scores = module.score(calibrated, for_test=True) | before
        result.scores |= {f"{split}_{name}": value for name, value in scores.items()}
    return result


def _gathered(pairs: Iterable[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """Join batches in place. With thousands of classes, `torch.cat` would need gigabytes more."""
    joined: list[Tensor] = []
    done = 0
    for pair in pairs:
        joined = joined or [part.new_empty((count, *part.shape[1:])) for part in pair]
        for whole, part in zip(joined, pair, strict=True):
            whole[done : done + len(part)] = part
        done += len(pair[0])
    return joined[0], joined[1]
