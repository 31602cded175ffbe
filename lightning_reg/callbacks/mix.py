"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019) on a user's batches."""

from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Gt
from torch import Tensor

from lightning_reg.augment import draws, mixing
from lightning_reg.augment.primitives.device.tensors import inside
from lightning_reg.augment.primitives.plans import Mixing
from lightning_reg.core.arguments import AtLeastTwo, NonNegative, Probability, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.strength import Strength
from lightning_reg.core.task import Target
from lightning_reg.engine.batches import Key, Path, ask_for, find_inputs, find_target, replaced, tensors_in
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.step import Step
from lightning_reg.functional.devices import to_device
from lightning_reg.functional.schedules import Schedule

_YES_NO_OR_IGNORED = (0, 1, -1, -100, 255)


class Mix(Regularizer):
    """Gives each training sample MixUp or CutMix, and mixes its loss to match.

    The step sees ordinary labels: each sample has its own or its partner's, drawn by their shares, which suits
    metrics and any loss. torch's losses get the exact mix. Targets that are numbers are blended, and a mask has
    the same box pasted in as its image.

    Args:
        num_classes: K. It is needed only with `soft`.
        mixup_alpha: The strength of MixUp; 0 turns it off.
        cutmix_alpha: The strength of CutMix; 0 turns it off. Inputs of shape `N×F` get MixUp alone.
        p: The chance that a sample is mixed at all.
        soft: Give the step `N×K` probabilities instead, for a loss of your own that takes them.
        schedule: As for `Regularizer`. It moves `p`.
        input_key: The batch's entry to mix, or several that share one pairing. By default the first of a list.
        target_key: The entry with the labels, where that is in doubt.
    """

    entry = "mix"
    phase = "mixing"
    mixup_alpha = Strength(scales=False, label="mixup_alpha")
    cutmix_alpha = Strength(scales=False, label="cutmix_alpha")
    p = Strength(high=1)

    @checked
    def __init__(
        self,
        num_classes: AtLeastTwo | None = None,
        mixup_alpha: NonNegative = 0.2,
        cutmix_alpha: NonNegative = 1.0,
        *,
        p: Annotated[Probability, Gt(0)] = 1.0,
        soft: bool = False,
        schedule: Schedule = "constant",
        input_key: Key | list[Key] | None = None,
        target_key: Key | None = None,
    ) -> None:
        mixing.require_an_alpha(mixup_alpha, cutmix_alpha)
        if soft and num_classes is None:
            raise ArgumentError("num_classes", "is needed with soft=True.")
        self.num_classes, self.mixup_alpha, self.cutmix_alpha, self.p = num_classes, mixup_alpha, cutmix_alpha, p
        self.soft, self.schedule, self.input_key, self.target_key = soft, schedule, input_key, target_key
        self.reset()

    def reset(self) -> None:
        self._blends_targets: bool | None = None  # read from the first batch

    def shape_targets(self, step: Step) -> None:
        if self.soft and self.num_classes:
            step.give_probabilities(step.locate(self.target_key), self.num_classes)

    def before_batch(self, step: Step) -> None:
        step.batch, path, target = self.mixed(step.batch)
        if target is not None:
            step.targets[path] = target

    def mixed(self, batch: Any) -> tuple[Any, Path, Target | None]:
        """Return the mixed batch, where its labels are, and the mix for the loss unless they are blended already."""
        path = find_target(batch, self.target_key)
        if path is None:
            raise ask_for("target_key", batch)
        tensors, paths = tensors_in(batch), find_inputs(batch, self.input_key, path)
        inputs, labels = [tensors[each] for each in paths], tensors[path]
        if not (self.mixup_alpha or self.cutmix_alpha):
            return batch, path, None
        try:
            mixing.check_batch("Mix", inputs, labels)
            if self._blends_targets is None:
                self._blends_targets = self._are_numbers(labels)
                if len(labels) == 1:
                    raise ValueError("Mix needs at least 2 samples in a batch. Raise the batch size.")
            rng, space = draws.generator(), self._space(inputs, labels)
            plan = mixing.draw(rng, len(labels), space, self.mixup_alpha, self.cutmix_alpha, self.p)
            changed = {each: plan.apply("Mix", x) for each, x in zip(paths, inputs, strict=True)}
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from None
        is_map = bool(space) and labels.ndim > len(space) and labels.shape[-len(space) :] == space
        changed[path], target = self._mixed_labels(labels, plan.in_space if is_map else plan.elsewhere, rng)
        return replaced(batch, changed), path, target

    def _are_numbers(self, labels: Tensor) -> bool:
        """Whether a blend of two targets is a target too. Classes are often stored as floats."""
        if not labels.is_floating_point():
            return False
        values = labels.detach().float().cpu().nan_to_num()
        if not torch.equal(values, values.round()):
            return True
        is_binary = bool(torch.isin(values, torch.tensor(_YES_NO_OR_IGNORED)).all())
        return labels.ndim == 2 and not is_binary and self.num_classes is None

    def _space(self, inputs: list[Tensor], labels: Tensor) -> tuple[int, ...]:
        space = mixing.space_of(inputs, self.mixup_alpha, self.cutmix_alpha)
        if not space and not self.mixup_alpha:
            raise ValueError("CutMix cannot cut a box out of inputs of one place. Set mixup_alpha above 0.")
        # A box suits neither a map at another resolution, nor a series that may be the input's future.
        is_other_map = labels.ndim > 2 and labels.shape[-len(space) :] != space
        is_series = labels.ndim > 1 and len(space) == 1 and labels.shape[-1:] == space
        return () if self.mixup_alpha and (is_other_map or is_series) else space

    def _mixed_labels(self, labels: Tensor, plan: Mixing, rng: np.random.Generator) -> tuple[Tensor, Target | None]:
        own = labels.contiguous()
        partners = own.roll(-plan.shift, dims=0)
        if plan.boxes is not None:
            sides = own.shape[-plan.boxes.shape[1] :]
            boxes = inside(plan.boxes, own.new_empty(len(own), 0, *sides))
            own = torch.where(boxes.view(len(own), *[1] * (own.ndim - len(sides) - 1), *sides), partners, own)
        if plan.weights is None:
            return own, None
        rows = np.stack([plan.weights, rng.random(len(own)) < plan.weights]).astype(np.float32)
        shares, is_drawn = to_device(torch.from_numpy(rows), own.device).view(2, -1, *[1] * (own.ndim - 1))
        target = Target(own, partners, shares.expand_as(own))
        if self._blends_targets:
            return target.blended(), None
        return torch.where(is_drawn.bool(), partners, own), target

    def state_dict(self) -> dict[str, Any]:
        return {"blends_targets": self._blends_targets}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._blends_targets = state_dict["blends_targets"]
