"""Making each file of a `ModelCheckpoint` hold the weights that its score and its name speak of."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_reg.engine import internals
from lightning_reg.engine.packages import classes
from lightning_reg.engine.run_state import callbacks_of, is_checking, is_dev_run
from lightning_reg.nn.overrides import Overrides

Figures = dict[str, Tensor]


class ScoredSaves:
    """Holds back a save that is ranked by a validation figure until the weights have been validated.

    Lightning would file the weights of any step under the score of the last validation.
    """

    def __init__(self) -> None:
        self.is_validated = True  # a resumed run has the figures of its checkpoint
        self._waiting: dict[Any, Callable[..., None]] = {}

    def attach(self, trainer: Any, overrides: Overrides) -> None:
        if not trainer.enable_validation:
            return
        for saver in callbacks_of(trainer, classes("callbacks.ModelCheckpoint")):
            internals.divert_ranked_saves(saver, overrides, partial(self._save, saver))
            overrides.set(saver, "on_validation_end", partial(self._after_validation, saver, saver.on_validation_end))

    def _save(self, saver: Any, save: Callable[..., None], trainer: Any, figures: Figures) -> None:
        self._waiting.pop(saver, None)
        if not self.is_validated:
            stale = figures.keys() - internals.logged_in_training(trainer) - {"epoch", "step"}
            if saver.monitor in stale:
                self._waiting[saver] = save
                if saver.save_top_k != -1:
                    return
            figures = figures | dict.fromkeys(stale, torch.tensor(math.nan))  # which Lightning ranks last
        save(trainer, figures)

    def _after_validation(self, saver: Any, hook: Callable[..., None], trainer: Any, pl_module: Any) -> None:
        hook(trainer, pl_module)
        if saver in self._waiting and is_checking(trainer):
            self._waiting.pop(saver)(trainer, internals.figures_for_saving(saver, trainer))


def save_delivered(trainer: Any, step: int, scores: dict[str, float]) -> None:
    """Have `ckpt_path="best"` open the restored weights. Without a monitor, Lightning takes the last for the best."""
    saver = trainer.checkpoint_callback
    if not isinstance(saver, classes("callbacks.ModelCheckpoint")) or is_dev_run(trainer):
        return
    has_them = step == trainer.global_step and internals.has_just_saved(saver, trainer)
    if saver.monitor is not None or not saver.best_model_path or has_them:
        return
    if saver.save_top_k == -1:
        saver.best_model_path = ""  # so that it is not replaced
    figures = {name: torch.tensor(value) for name, value in scores.items()}
    # Named after the last epoch and step, since that is where it resumes.
    figures |= {"epoch": torch.tensor(trainer.current_epoch - 1), "step": torch.tensor(trainer.global_step)}
    internals.save_as_best(saver, trainer, figures)
