"""A user's logits and losses, read where the batch's labels reach one of torch's losses."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.core.task import Target
from lightning_reg.engine.batches import find_target, replaced, tensors_in
from lightning_reg.tasks.labels import LabelWatch, LossCall
from lightning_reg.tasks.losses import DISTANCES, OVER_CLASSES

_BINS = 15


def watched(step: Callable[..., Any], watch: LabelWatch) -> Callable[..., Any]:
    """Return a step that notes in `watch` the losses that its labels reach."""

    def call(batch: Any, *more: Any) -> Any:
        if (path := find_target(batch)) is not None:
            labels = tensors_in(batch)[path]
            batch = replaced(batch, {path: watch.marked(labels, Target(labels), path)})
        return step(batch, *more)

    return update_wrapper(call, getattr(step, "__wrapped__", step))


def only_call(calls: list[LossCall]) -> LossCall | None:
    """Return the call, if the labels were compared with one set of outputs. Of several heads none is the answer."""
    places = {(call.outputs.data_ptr(), call.outputs.shape) for call in calls}
    return calls[0] if len(places) == 1 and calls[0].function is not None else None


def repeatable(call: LossCall) -> "partial[Tensor] | None":
    """Return the call's loss as a function of other outputs and labels, unless it weighs each sample."""
    if call.function not in OVER_CLASSES and call.arguments.get("weight") is not None:
        return None
    return partial(call.function, **call.arguments | {"reduction": "mean", "reduce": None, "size_average": None})


def takes_the_same_outputs(first: Any, second: Any) -> bool:
    return first is second or (first in DISTANCES and second in DISTANCES)


class AnswerRecorder:
    """Adds up a classifier's accuracy and calibration. One batch that is not a classifier's voids them."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(3, _BINS, device=device)  # count, confidence and hits, by confidence
        self._doubts = torch.zeros((), device=device)

    @torch.no_grad()
    def add(self, call: LossCall | None) -> None:
        if (
            call is None
            or call.function not in OVER_CLASSES
            or call.labels.is_floating_point()
            or call.outputs.ndim < 2
        ):
            self._doubts += 1
            return
        outputs, counted = call.outputs.float(), call.labels != call.arguments["ignore_index"]
        highest, predicted = outputs.max(dim=1)
        total = outputs.logsumexp(dim=1)
        if call.function is F.nll_loss:
            self._doubts += (total.abs() > 0.05).any()  # these are no log-probabilities
        else:
            self._doubts += (outputs >= 0).all() & ((outputs.sum(dim=1) - 1).abs() < 0.01).all()  # and these no logits
        confidence = (highest - total).exp().nan_to_num()
        values = torch.stack([counted, confidence * counted, (predicted == call.labels) & counted]).flatten(1)
        self._sums.index_add_(1, (confidence.flatten() * _BINS).long().clamp(0, _BINS - 1), values)

    def figures(self, trainer: Trainer) -> dict[str, float]:
        """Return "acc" and "ece", or nothing. Every process must call this together."""
        count, confidence, hits = trainer.strategy.reduce(self._sums, reduce_op="sum").cpu().double()
        if trainer.strategy.reduce(self._doubts, reduce_op="sum") or not count.sum():
            return {}
        return {"acc": float(hits.sum() / count.sum()), "ece": float((confidence - hits).abs().sum() / count.sum())}
