"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019) on a user's batches."""

import math
from typing import Annotated, Any

import torch
from annotated_types import Gt
from torch import Tensor

from lightning_reg.augment import draws, mixing
from lightning_reg.augment.primitives.device.tensors import inside, per_sample
from lightning_reg.augment.primitives.plans import Mixing
from lightning_reg.core.arguments import AtLeastTwo, NonNegative, Probability, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.strength import Strength
from lightning_reg.core.task import Target
from lightning_reg.engine import batches
from lightning_reg.engine.batches import Keys, Path, find_inputs, find_targets, replaced, tensors_in
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.run_state import warn
from lightning_reg.engine.step import Step
from lightning_reg.functional.devices import upload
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
        target_key: The entry with the labels, where that is in doubt, or a list of several.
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
        input_key: Keys | None = None,
        target_key: Keys | None = None,
    ) -> None:
        mixing.require_an_alpha(mixup_alpha, cutmix_alpha)
        if soft and num_classes is None:
            raise ArgumentError("num_classes", "is needed with soft=True.")
        self.num_classes, self.mixup_alpha, self.cutmix_alpha, self.p = num_classes, mixup_alpha, cutmix_alpha, p
        self.soft, self.schedule, self.input_key, self.target_key = soft, schedule, input_key, target_key
        self.reset()

    def reset(self) -> None:
        self._are_numbers: dict[Path, bool] = {}  # for each target, read from its first batch
        self._is_exact = True
        self._has_checked = False
        self._unmixed: list[Path] = []  # watched in the first step

    def shape_targets(self, step: Step) -> None:
        if self.soft and self.num_classes:
            for path in find_targets(step.batch, self.target_key):
                step.give_probabilities(path, self.num_classes)

    def before_batch(self, step: Step) -> None:
        before = step.batch
        step.batch, targets = self.mixed(before)
        for path, target in targets.items():
            if self._is_exact or path in step.soft_classes:
                step.mix(path, target)
        if not self._has_checked and step.batch is not before and not isinstance(self.target_key, list):
            self._watch_the_unmixed(step, tensors_in(before))

    def _watch_the_unmixed(self, step: Step, before: dict[Path, Tensor]) -> None:
        count = len(before[next(iter(self._are_numbers))])
        others = {path: tensor for path, tensor in tensors_in(step.batch).items() if path not in self._are_numbers}
        self._unmixed = [path for path, t in others.items() if t is before[path] and t.shape[:1] == (count,)]
        self._has_checked = True
        for path in self._unmixed:
            step.target(path)

    def after_forward(self, step: Step) -> None:
        self._is_exact &= not any(call.may_be_weighed_by_labels for call in step.calls)
        unmixed, self._unmixed = self._unmixed, []
        if reached := [call.entry for call in step.calls if call.entry in unmixed]:
            keys = [batches.key_of(path) for path in dict.fromkeys([*self._are_numbers, *reached])]
            message = (
                f"The batch's entry {batches.key_of(reached[0])!r} is the target of a loss too, and Mix leaves it "
                f"unmixed. Set target_key to a list of the entries to mix, such as {keys}."
            )
            if self.target_key is None:
                raise InputError(message)
            warn(step.trainer, message)

    def mixed(self, batch: Any) -> tuple[Any, dict[Path, Target]]:
        """Return the mixed batch, and the mix for the loss of each target that is not blended already."""
        tensors, targets = tensors_in(batch), find_targets(batch, self.target_key)
        inputs = {path: tensors[path] for path in find_inputs(batch, self.input_key, targets)}
        if not (self.mixup_alpha or self.cutmix_alpha):
            return batch, {}
        try:
            for path in targets:
                mixing.check_batch("Mix", list(inputs.values()), tensors[path])
            if self.target_key is None:
                targets += _further_targets(tensors, inputs, targets[0])
            count = len(tensors[targets[0]])
            if count == 1 and not self._are_numbers:
                raise ValueError("Mix needs at least 2 samples in a batch. Raise the batch size.")
            rng, space = draws.generator(), self._space(list(inputs.values()), [tensors[path] for path in targets])
            plan = mixing.draw(rng, count, space, self.mixup_alpha, self.cutmix_alpha, self.p)
            plan = plan.with_swaps(rng, count).on(mixing.shared_device([tensors[p] for p in (*inputs, *targets)]))
            changed = {path: plan.apply("Mix", x) for path, x in inputs.items()}
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from None
        mixes = {}
        for path in targets:
            labels = tensors[path]
            if path not in self._are_numbers:
                self._are_numbers[path] = _are_numbers(labels, has_classes=self.num_classes is not None)
            own = (plan.in_space, plan.swaps[0]) if _is_map_of(labels, space) else (plan.elsewhere, plan.swaps[1])
            changed[path], target = _mixed_labels(labels, *own, self._are_numbers[path])
            if target is not None:
                mixes[path] = target
        return replaced(batch, changed), mixes

    def _space(self, inputs: list[Tensor], targets: list[Tensor]) -> tuple[int, ...]:
        space = mixing.space_of(inputs, self.mixup_alpha, self.cutmix_alpha)
        # A box suits neither a map at another resolution, nor a series that may be the input's future.
        other_maps = [y for y in targets if y.ndim > 2 and math.prod(y.shape[1:]) > 1 and not _is_map_of(y, space)]
        if self.mixup_alpha:
            return () if other_maps or (len(space) == 1 and any(_is_map_of(y, space) for y in targets)) else space
        if not space:
            raise ValueError("CutMix cannot cut a box out of inputs of one place. Set mixup_alpha above 0.")
        if other_maps:
            raise ValueError(
                f"CutMix cannot paste a box of inputs of size {space} into targets of shape "
                f"{tuple(other_maps[0].shape)}. Give masks that size in their last axes, or set mixup_alpha above 0."
            )
        return space

    def state_dict(self) -> dict[str, Any]:
        return {"are_numbers": self._are_numbers, "is_exact": self._is_exact, "has_checked": self._has_checked}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._are_numbers, self._is_exact = state_dict["are_numbers"], state_dict["is_exact"]
        self._has_checked = state_dict["has_checked"]


def _is_map_of(labels: Tensor, space: tuple[int, ...]) -> bool:
    return bool(space) and labels.ndim > len(space) and labels.shape[-len(space) :] == space


def _further_targets(tensors: dict[Path, Tensor], inputs: dict[Path, Tensor], first: Path) -> list[Path]:
    """Find entries such as `coarse_label`, and a `mask` of the image's size."""
    image = next(iter(inputs.values()))
    return [
        path
        for path, tensor in tensors.items()
        if path != first and path not in inputs and tensor.shape[:1] == image.shape[:1]
        if batches.is_named_as_labels(path)
        or (batches.is_named_as_mask(path) and image.ndim > 3 and _is_map_of(tensor, image.shape[2:]))
    ]


def _are_numbers(labels: Tensor, has_classes: bool) -> bool:
    """Whether a blend of two targets is a target too. Classes are often stored as floats."""
    if not labels.is_floating_point():
        return False
    values = labels.detach().float().cpu().nan_to_num()
    if not torch.equal(values, values.round()):
        return True
    is_binary = bool(torch.isin(values, torch.tensor(_YES_NO_OR_IGNORED)).all())
    return labels.ndim == 2 and not is_binary and not has_classes


def _mixed_labels(labels: Tensor, plan: Mixing, swaps: Any, blends: bool) -> tuple[Tensor, Target | None]:
    """Return what the step sees, and the mix for its loss if that is something else."""
    own = labels.contiguous()
    partners = own.roll(-plan.shift, dims=0)
    shares, boxes, swaps = upload(own.device, plan.weights, plan.boxes, swaps)
    if boxes is not None:
        sides = own.shape[-boxes.shape[1] :]
        mask = inside(boxes, sides).view(len(own), *[1] * (own.ndim - len(sides) - 1), *sides)
        own = torch.where(mask, partners, own)
    if shares is None:
        return own, None
    target = Target(own, partners, per_sample(shares, own).expand_as(own))
    if blends:
        return target.blended(), None
    return torch.where(per_sample(swaps, own), partners, own), target
