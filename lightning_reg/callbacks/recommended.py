"""The default stack."""

from lightning.pytorch import Callback

from lightning_reg.callbacks.early_stopping import EarlyStopping
from lightning_reg.callbacks.ema import EMA
from lightning_reg.callbacks.exact_resume import ExactResume
from lightning_reg.callbacks.overfit_monitor import OverfitMonitor
from lightning_reg.callbacks.soft_targets import LabelSmoothing


def recommended(num_classes: int | None = None, *, monitor: str = "val_loss") -> list[Callback]:
    """Return callbacks that suit nearly any module, as a plain list to add to or take from.

    Args:
        num_classes: Adds `LabelSmoothing`, for a module whose loss is cross-entropy.
        monitor: The validation loss, as the module logs it.
    """
    callbacks: list[Callback] = [EMA(), EarlyStopping(monitor, patience=10), ExactResume(), OverfitMonitor(monitor)]
    return callbacks if num_classes is None else [*callbacks, LabelSmoothing(num_classes)]
