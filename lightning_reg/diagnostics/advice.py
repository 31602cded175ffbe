"""Reading the gap between clean training data and validation data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["regularise more", "regularise less", "train longer", "sound"]

# Shares of a trivial model's error. Beyond the first a gap is worth closing; beyond the second the fit is poor.
_WIDE_GAP = 0.08
_POOR_FIT = 0.25
# The share of the validation loss that the last quarter of the run must remove to count as progress.
_STILL_FALLING = 0.05


@dataclass(frozen=True)
class Advice:
    verdict: Verdict
    reason: str

    def __str__(self) -> str:
        return f"{self.verdict.capitalize()}: {self.reason}"


def advise(
    train: Mapping[str, float],
    val: Mapping[str, float],
    val_losses: Sequence[float],
    trivial_error: float,
    val_count: int,
) -> Advice:
    """Judge a model by its scores on clean training data and on validation data.

    Args:
        train: "loss", and "acc" where there is one.
        val: The same.
        val_losses: The validation loss at each check of the run.
        trivial_error: The error (1 − accuracy, or else the loss) of a model that ignores its input.
        val_count: The number of validation samples, which says how large a gap chance alone can make.
    """
    if "acc" in train and "acc" in val:
        whole = 100 if max(train["acc"], val["acc"]) > 1 else 1  # some log a percentage
        train_error, val_error = 1 - train["acc"] / whole, 1 - val["acc"] / whole
        trivial_error = max(trivial_error, 0.1)  # where one class is nearly all, a few errors are no poor fit
        noise = math.sqrt(val_error * (1 - val_error) / val_count)
        figures = f"the error is {train_error:.1%} on clean training data and {val_error:.1%} on validation data"
    else:
        train_error, val_error = train["loss"], val["loss"]
        noise = abs(val_error) * math.sqrt(2 / val_count)  # the spread of a mean of squared normal errors
        figures = f"the loss is {train_error:.4g} on clean training data and {val_error:.4g} on validation data"
    gap = val_error - train_error
    if gap > max(_WIDE_GAP * trivial_error, 2 * noise, train_error / 3):
        return Advice(
            "regularise more", f"{figures}. Stronger augmentation or decay, or more data, should narrow that."
        )
    earlier = val_losses[len(val_losses) * 3 // 4 - 1] if len(val_losses) > 1 else math.nan
    if val_error > _WIDE_GAP * trivial_error and val_losses and val_losses[-1] < (1 - _STILL_FALLING) * earlier:
        fall = f"the validation loss still fell from {earlier:.4g} to {val_losses[-1]:.4g} at the end"
        return Advice("train longer", f"{figures}, and {fall}.")
    if train_error > _POOR_FIT * trivial_error and len(val_losses) < 3:
        return Advice("train longer", f"{figures}, after only {len(val_losses)} validation(s).")
    if train_error > _POOR_FIT * trivial_error:
        return Advice(
            "regularise less",
            f"{figures}. The model does not fit even its training data: weaken any regularisers, enlarge it or "
            "train it longer. If none of that helps, what is left is noise in the data.",
        )
    if gap > max(_WIDE_GAP * trivial_error, train_error / 3):
        return Advice("sound", f"{figures}. With {val_count} validation samples, that gap may be chance.")
    return Advice("sound", f"{figures}. The fit is good and the gap is small.")
