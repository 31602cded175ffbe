"""What the name of a logged figure says: its split, and whether it should rise or fall."""

import re
from collections.abc import Iterable
from typing import Literal

from lightning_reg.core.errors import ArgumentError

Mode = Literal["min", "max"]


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VALIDATION = _word_set("val valid validation dev eval")
_OTHER_SPLITS = _word_set("train training test")
_LOSSES = _word_set("loss losses error errors err")
_FALLING = _word_set(
    "mse rmse mae mape smape wape mase msle rmsle nrmse nmse nll ce bce crossentropy xent logloss perplexity ppl "
    "bpd bpc wer cer eer der fid kid lpips ece brier crps kl kld hausdorff hd epe mpjpe ade fde "
    "fpr fnr l1 l2"
)
_RISING = _word_set(
    "acc accuracy top auc auroc aucroc rocauc auprc aupr f1 f2 fbeta fscore r2 iou miou jaccard dice dsc precision "
    "recall sensitivity specificity map ap mcc matthews kappa pearson spearman bleu sacrebleu rouge rougel "
    "rougelsum meteor cider chrf psnr ssim msssim snr sdr sisdr sisnr pesq stoi ndcg mrr reward"
)
# These make another figure of a known one, as in `val_acc_gap` and `val_neg_loss`.
_DOUBTS = _word_set("neg negative minus inv inverse gap drop diff delta std var variance ratio improvement gain")


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def mode_from_name(name: str) -> Mode | None:
    """Return the direction in which a figure gets better, if its name leaves no doubt."""
    # Both readings of capitals and digits: `valLoss` and `mIoU`, `acc1` and `f1`.
    words = {*words_of(name), *words_of(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name))}
    words |= {word.rstrip("0123456789") for word in words}
    if words & _DOUBTS or re.search(r"(?<![^\W_])1-", name):
        return None
    if words & _LOSSES:
        return "min"
    falls, rises = bool(words & _FALLING), bool(words & _RISING)
    if falls == rises:
        return None
    return "min" if falls else "max"


def unknown_direction(name: str) -> ArgumentError:
    return ArgumentError(
        "mode", f"is needed, because nothing tells whether {name!r} should rise or fall. Set it to 'max' or 'min'."
    )


def validation_figure(name: str) -> str | None:
    """Return "loss" for `val_loss`, `val/loss`, `valid_loss` or `loss/val`, and None for another split's figure."""
    words = words_of(re.sub(r"(_epoch)?(/dataloader_idx_0)?$", "", name))
    rest = ["acc" if word == "accuracy" else word for word in words if word not in _VALIDATION]
    return "_".join(rest) if 0 < len(rest) < len(words) else None


def is_of_another_split(name: str) -> bool:
    return bool(_OTHER_SPLITS.intersection(words_of(name))) and validation_figure(name) is None


def as_logged(name: str, logged: Iterable[str]) -> str | None:
    """Return `name` if it is logged, or else the one other spelling of that validation figure."""
    logged = list(logged)
    if name in logged:
        return name
    figure = validation_figure(name)
    spellings = [other for other in logged if figure and validation_figure(other) == figure]
    # With `on_step=True`, Lightning logs a figure both with and without `_epoch`.
    return min(spellings, key=len) if len({other.replace("_epoch", "") for other in spellings}) == 1 else None
