"""One fit of a study, in whichever process it lands."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from lightning_reg.core.files import replacing
from lightning_reg.core.folder import write_json
from lightning_reg.data.memo import remember_for
from lightning_reg.recipe.recipe import Recipe
from lightning_reg.runs.tracking import Tracker
from lightning_reg.studies.experiment import Experiment, Harness

Scores = dict[str, Any]  # "failure" holds the reason, if there are no figures


class Pruned(Exception):
    """Ends a trial that is not worth finishing."""


@dataclass
class Trial:
    name: str
    recipe: Recipe
    test: bool = False
    keep_outputs: bool = False
    callbacks: list[Callback] = field(default_factory=list)


@contextmanager
def quiet() -> Iterator[None]:
    """Keep Lightning's notices from being repeated for every trial."""
    loggers = list(map(logging.getLogger, ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")))
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def run_trial(experiment: Experiment, trial: Trial, file: Path, study_id: str, device: int | None) -> Scores:
    """Train, and write the scores to `file`. A trial that diverges or fails is a result too."""
    remember_for(study_id)
    folder = file.parent.parent
    with quiet():
        tracker = Tracker.of(trial.recipe.merged({"wandb": {"name": None}}), group=folder.name)
        loggers = list(tracker.start_trial(trial.recipe, folder, trial.name, study_id)) if tracker else []
        scores: Scores = {"failure": "interrupted"}
        try:
            harness = Harness(device, trial.test, trial.callbacks, loggers, file.with_suffix(""))  # type: ignore[arg-type]
            fitted = experiment.fit(trial.recipe, harness)
            scores = fitted.scores
            if scores.get("diverged") or not all(math.isfinite(v) for v in scores.values() if isinstance(v, float)):
                scores = {"failure": "diverged"}
            elif trial.keep_outputs:
                with replacing(file.with_suffix(".pt")) as outputs:
                    torch.save(fitted.outputs(), outputs)
        except SystemExit:  # how Lightning ends on Ctrl-C
            raise KeyboardInterrupt from None
        except Pruned:
            scores = {"failure": "pruned"}
        except Exception as error:
            scores = {"failure": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
            return scores  # with no file, so that it is tried again next time
        finally:
            if tracker:
                tracker.finish(scores, {}, None)
    write_json(file, scores)
    return scores
