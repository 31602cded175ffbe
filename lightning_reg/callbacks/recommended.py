"""The default stack."""

from typing import Literal

from lightning.pytorch import Callback

from lightning_reg.callbacks.early_stopping import EarlyStopping
from lightning_reg.callbacks.ema import EMA
from lightning_reg.callbacks.label_smoothing import LabelSmoothing
from lightning_reg.callbacks.monitoring.overfit_monitor import OverfitMonitor
from lightning_reg.callbacks.resuming.exact_resume import ExactResume


def recommended(
    num_classes: int | None = None, *, monitor: str = "val_loss", mode: Literal["min", "max"] | None = None
) -> list[Callback]:
    """Return callbacks that suit nearly any module, as a plain list to add to or take from.

    Args:
        num_classes: Adds `LabelSmoothing`, for a module whose loss is cross-entropy.
        monitor: The figure to stop on, as the module logs it. Without validation there is no early stopping.
        mode: Whether that figure should fall ("min") or rise ("max"). It is needed unless the module's task, a
            logged torchmetrics object or the name tells.
    """
    stopping = EarlyStopping(monitor, 10, mode or "auto", optional=True)
    loader = "".join(monitor.partition("/dataloader_idx_")[1:])
    watching = OverfitMonitor(f"val_loss{loader}", step="training_step", optional=True)
    callbacks: list[Callback] = [EMA(), stopping, ExactResume(), watching]
    return callbacks if num_classes is None else [*callbacks, LabelSmoothing(num_classes)]
