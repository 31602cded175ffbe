"""What a user's module predicts for its validation data, whatever form its outputs have."""

from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.callbacks.monitoring.answers import only_call
from lightning_reg.core.errors import InputError
from lightning_reg.core.task import Target
from lightning_reg.engine.batches import find_inputs, find_target, replaced, tensors_in
from lightning_reg.nn.overrides import Overrides
from lightning_reg.tasks.labels import LabelWatch, LossCall
from lightning_reg.tasks.losses import BINARY, OVER_CLASSES


def validation_predictions(trainer: Any, module: Any, loader: Any) -> tuple[Tensor, Tensor]:
    """Return logits with their classes, or else values or probabilities with float targets."""
    original, pairs = module.validation_step, []

    def recording(batch: Any, *more: Any) -> Any:
        watch, target = LabelWatch(), find_target(batch)
        candidates = {path: tensor for path, tensor in tensors_in(batch).items() if target in (path, None)}
        marked = {path: watch.marked(tensor, Target(tensor), path) for path, tensor in candidates.items()}
        try:
            output = original(replaced(batch, marked), *more)
        finally:
            watch.close()
        outputs, targets = _answered(module, batch, only_call(watch.calls))
        pairs.append((outputs.float().cpu(), targets.cpu()))
        return output

    with Overrides() as overrides:
        overrides.set(module, "validation_step", update_wrapper(recording, original))
        trainer.validate(module, loader, verbose=False)
    return torch.cat([outputs for outputs, _ in pairs]), torch.cat([targets for _, targets in pairs])


def _answered(module: Any, batch: Any, call: LossCall | None) -> tuple[Tensor, Tensor]:
    if call is not None and call.function in BINARY:
        return call.outputs if call.function is F.binary_cross_entropy else call.outputs.sigmoid(), call.labels
    if call is not None and call.function in OVER_CLASSES:
        if call.labels.is_floating_point():
            return call.outputs.softmax(dim=1), call.labels
        counted = call.labels != call.arguments["ignore_index"]
        return call.outputs.movedim(1, -1)[counted], call.labels[counted]
    # A regression's loss may take its targets in other units.
    tensors, target = tensors_in(batch), find_target(batch) if call is None else call.entry
    if target is None:
        raise InputError("bias_variance calls `forward`, so it needs batches of inputs and labels.")
    return module(*(tensors[path] for path in find_inputs(batch, None, [target]))), tensors[target]
