"""A run's `report.html`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_reg.callbacks.label_smoothing import LabelSmoothing
from lightning_reg.callbacks.mix import Mix
from lightning_reg.core.folder import RunFolder
from lightning_reg.diagnostics import capacity
from lightning_reg.engine.randomness import seeded
from lightning_reg.recipe.build import Parts
from lightning_reg.report import wording


def write_run_report(
    folder: RunFolder, parts: Parts, summary: Mapping[str, Any], answers: Mapping[str, Any], shown: int
) -> dict[str, Any]:
    """Write the page, with the task's pictures of the `answers` for `shown` samples, and return all its pictures."""
    from lightning_reg.diagnostics.pictures import MOST_CLASSES_SHOWN
    from lightning_reg.report import figures, pages

    rows = folder.history()
    pictures: dict[str, Any] = {"curves": figures.curves(rows, parts.module.task.curves, summary["best_epoch"])}
    pictures["strengths"], constant = figures.strengths(rows)
    pictures |= answers
    mixes = [callback for callback in parts.callbacks if isinstance(callback, Mix)]
    is_augmented = bool(parts.data.transform or mixes)
    examples = _examples(parts, mixes, is_augmented)
    if isinstance(examples[0], np.ndarray):
        pictures["augmented_batch"], examples = figures.picture_rows(examples), []
    pictures = {name: picture for name, picture in pictures.items() if picture is not None}
    split, headline = wording.headline(summary)
    pages.write_page(
        folder.report,
        "run.html",
        title=parts.recipe.name,
        split=split,
        pictured=f"{split} split" if shown in (summary["test_samples"], summary["val_samples"]) else f"{shown} samples",
        headline=headline,
        sentences=wording.sentences(summary),
        summary=summary,
        pictures=pictures,
        constant=constant,
        some_classes=len(parts.data.classes or ()) > MOST_CLASSES_SHOWN,
        examples=list(zip(*examples[:2], strict=True)),
        is_augmented=is_augmented,
        is_mixed=bool(mixes),
        is_smoothed=any(isinstance(callback, LabelSmoothing) for callback in parts.callbacks),
        size=capacity.parameter_count(parts.module),
        recipe=parts.recipe.as_yaml(),
    )
    return pictures


def _examples(parts: Parts, mixes: list[Mix], is_augmented: bool) -> list[Any]:
    """Return some training samples as they are, then twice as augmentation changes them."""
    data = parts.data
    rows = data.splits["clean"][: 10 if data.encoder.kind == "image" else 5]
    batches = []
    for draw, split in enumerate(("clean", "train", "train") if is_augmented else ("clean",)):
        stages = data.stages(split)
        with seeded(draw):
            batch = list(stages.finish(stages.augment(stages.load(rows)), torch.from_numpy(data.index.targets[rows])))
            for mix in mixes if split == "train" else ():
                batch = mix.mixed(batch)[0]
        batches.append(data.encoder.display(batch[0]))
    return batches
