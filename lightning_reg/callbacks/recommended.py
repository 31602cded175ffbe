"""The default stack."""

from typing import Literal

from lightning.pytorch import Callback

from lightning_reg.callbacks.early_stopping import EarlyStopping
from lightning_reg.callbacks.ema import EMA
from lightning_reg.callbacks.monitoring.overfit_monitor import OverfitMonitor
from lightning_reg.callbacks.resuming.exact_resume import ExactResume
from lightning_reg.callbacks.soft_targets import LabelSmoothing
from lightning_reg.diagnostics.advice import higher_is_better


def recommended(
    num_classes: int | None = None, *, monitor: str = "val_loss", mode: Literal["min", "max"] | None = None
) -> list[Callback]:
    """Return callbacks that suit nearly any module, as a plain list to add to or take from.

    Args:
        num_classes: Adds `LabelSmoothing`, for a module whose loss is cross-entropy.
        monitor: The figure to stop on, as the module logs it.
        mode: By default "max" for a name that ends in acc, accuracy, auc, auroc, f1 or r2, and otherwise "min".
    """
    mode = mode or ("max" if higher_is_better(monitor) else "min")
    watch = OverfitMonitor(monitor if mode == "min" else "val_loss")
    callbacks: list[Callback] = [EMA(), EarlyStopping(monitor, 10, mode), ExactResume(), watch]
    return callbacks if num_classes is None else [*callbacks, LabelSmoothing(num_classes)]
