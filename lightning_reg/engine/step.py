"""One training batch on its way through the regularisers and the user's `training_step`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_reg.core.errors import InputError
from lightning_reg.core.regularizer import Hooks
from lightning_reg.core.task import Target
from lightning_reg.engine.batches import Path, copied, find_inputs, find_target, find_targets, replaced, tensors_in
from lightning_reg.engine.owner import WeightOwner
from lightning_reg.engine.run_state import progress
from lightning_reg.functional.targets import mixed_probabilities, smooth
from lightning_reg.tasks.labels import LabelWatch, LossCall

_SOFT_HINT = (
    "Mix and LabelSmoothing leave the batch's labels as they are, and act in torch's losses. If your step expects N×K "
    "probabilities, give them soft=True."
)


def step_arguments(step: Any, batch: Any, batch_idx: int = 0) -> tuple[Any, ...]:
    return (batch, batch_idx) if is_param_in_hook_signature(step, "batch_idx", min_args=2) else (batch,)


class Step:
    """What a regulariser's `before_batch` and `loss` are given.

    Attributes:
        module: The LightningModule.
        trainer: Its Trainer.
        batch: The batch, as `training_step` gets it.
        output: What `training_step` returned.
    """

    def __init__(self, wrapper: "WrappedStep", batch: Any, more: tuple[Any, ...]) -> None:
        self.module, self.trainer = wrapper.module, wrapper.module.trainer
        self.batch, self.output = batch, None
        self.targets: dict[Path, Target] = {}
        self.soft_classes: dict[Path, int] = {}  # for the labels that are given as probabilities
        self.calls: list[LossCall] = []
        self._drawn: dict[Path, Tensor] = {}  # the labels that each mix in `targets` belongs to
        self._wrapper, self._more = wrapper, more

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1."""
        return progress(self.trainer)

    @property
    def inputs(self) -> Tensor:
        """The batch's first input."""
        return tensors_in(self.batch)[find_inputs(self.batch, None, [find_target(self.batch)])[0]]

    @property
    def labels(self) -> Tensor:
        """The batch's labels."""
        return tensors_in(self.batch)[find_targets(self.batch, None)[0]]

    @property
    def loss(self) -> Tensor:
        """The module's own loss, without added terms."""
        return self.output.get("loss") if isinstance(self.output, Mapping) else self.output  # type: ignore[return-value]

    @property
    def outputs(self) -> Tensor:
        """What the module's loss compared with the labels: the logits of a classifier."""
        if not self.calls:
            raise InputError(
                "step.outputs is not known, because the batch's labels reached none of torch's losses. Call the net "
                "yourself, inside `with step.untraced():`."
            )
        return self.calls[0].outputs

    def again(self, batch: Any = None) -> "Step":
        """Run `training_step` once more, on this batch or another, and return that step.

        Gradients flow. Nothing is logged, and the module's metrics, counters and BatchNorm statistics do not move.
        """
        twin = self.twin()
        if batch is not None:
            twin.batch = batch
        with self.untraced():
            self._wrapper.run(twin)
        return twin

    def untraced(self) -> Any:
        """Return a context in which your own passes through the module leave no trace, as those of `again` do."""
        return self._wrapper.owner().untraced()

    def twin(self) -> "Step":
        twin = Step(self._wrapper, self.batch, self._more)
        twin.targets, twin.soft_classes, twin._drawn = self.targets, self.soft_classes, self._drawn
        return twin

    def target(self, path: Path) -> Target:
        """Return what the loss will be computed on in place of these labels, to change it."""
        if path not in self.targets:
            self.targets[path] = Target(tensors_in(self.batch)[path])
        return self.targets[path]

    def mix(self, path: Path, target: Target) -> None:
        """Have the loss take this mix in place of the labels that the batch now holds, unless they are replaced."""
        self.targets[path], self._drawn[path] = target, tensors_in(self.batch)[path]

    def give_probabilities(self, path: Path, num_classes: int) -> None:
        """Have the step get these labels as `N×K` probabilities."""
        self.soft_classes[path] = num_classes
        self.target(path)

    def marked_batch(self, batch: Any, watch: LabelWatch) -> Any:
        """Return `batch`, which is the step's or a copy of it, with labels that bring their targets to the loss."""
        tensors, labels = tensors_in(batch), {}
        own = tensors if batch is self.batch else tensors_in(self.batch)
        for path, target in self.targets.items():
            if path not in tensors:
                continue
            seen = tensors[path]
            if own[path] is not self._drawn.get(path):
                target = Target(seen, smoothing=target.smoothing)
            if path in self.soft_classes:
                seen = _probabilities(target, self.soft_classes[path])
                target = Target(seen, smoothing=None if target.smoothing is None else 0.0)
            labels[path] = watch.marked(seen, target, path)
        return replaced(batch, labels)


def _probabilities(target: Target, num_classes: int) -> Tensor:
    probabilities, labels = mixed_probabilities(target, num_classes), target.labels
    if labels.shape[1:] == (1,) and not labels.is_floating_point():  # a column of labels is no map of them
        probabilities = probabilities[..., 0]
    return smooth(probabilities, target.smoothing or 0.0)


class WrappedStep:
    """Stands in for a module's `training_step` during a fit. Outside Lightning's own call it changes nothing."""

    def __init__(self, module: Any, regularizers: Sequence[Hooks], owner: Callable[[], WeightOwner]) -> None:
        self.module, self.owner, self._regularizers = module, owner, regularizers
        self._original = module.training_step
        self.__wrapped__ = getattr(self._original, "__wrapped__", self._original)  # where Lightning reads arguments
        self.__name__ = "training_step"
        self._with_terms = [r for r in regularizers if type(r).loss is not Hooks.loss]
        self._keeps_batch = bool(self._with_terms) or any(r.repeats_step for r in regularizers)
        self._is_expected = False
        self._current: Step | None = None
        self._watches: list[LabelWatch] = []
        if self._with_terms and not module.automatic_optimization:
            raise InputError(
                f"{type(self._with_terms[0]).__name__} adds to the loss that `training_step` returns, so it needs "
                "automatic optimisation."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "training_step")  # a copy of the module gets its own method

    @property
    def is_under_way(self) -> bool:
        return self._current is not None

    def expect_batch(self) -> None:
        self.end_batch()
        self._is_expected = True

    def end_batch(self) -> None:
        # Not sooner, since activation checkpointing may run a loss again in the backward pass.
        while self._watches:
            self._watches.pop().close()
        self._is_expected, self._current = False, None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_expected or keywords:  # a `validation_step` may call it too
            return self._original(*arguments, **keywords)
        self._is_expected = False
        try:
            if self._current is None:
                step = self._current = self._prepared(arguments[0], arguments[1:])
            else:  # SAM's second pass, or another evaluation of LBFGS
                step = self._current.twin()
            self.run(step)
            for regularizer in self._regularizers:
                regularizer.after_forward(step)
            return self._with_added_terms(step)
        finally:
            self._is_expected = True

    def _prepared(self, batch: Any, more: tuple[Any, ...]) -> Step:
        step = Step(self, batch, more)
        self.shape_targets(step)
        for regularizer in self._regularizers:
            regularizer.before_batch(step)
        return step

    def shape_targets(self, step: Step) -> None:
        for regularizer in self._regularizers:
            regularizer.shape_targets(step)

    def run(self, step: Step, finds_outputs: bool = False) -> None:
        """Call the module's own `training_step`."""
        if (finds_outputs or self._with_terms) and not step.targets and (path := find_target(step.batch)) is not None:
            step.target(path)
        batch = copied(step.batch) if self._keeps_batch else step.batch  # a step may take its batch apart
        if step.targets:
            self._watches.append(watch := LabelWatch(step.calls))
            batch = step.marked_batch(batch, watch)
        try:
            step.output = self._original(batch, *step._more)
        except (RuntimeError, IndexError) as error:
            is_softened = any(t.smoothing is not None or t.partners is not None for t in step.targets.values())
            if is_softened and not step.soft_classes and not step.calls and self.module.global_step == 0:
                error.add_note(_SOFT_HINT)
            raise

    def run_clean(self, batch: Any, batch_idx: int) -> Step:
        """Run the module's own `training_step` outside Lightning's loop, with nothing mixed or smoothed."""
        step = Step(self, batch, step_arguments(self._original, batch, batch_idx)[1:])
        self.shape_targets(step)
        try:
            self.run(step, finds_outputs=True)
        finally:
            self.end_batch()
        return step

    def repeat(self) -> Tensor:
        """Return the whole loss of one more pass over the batch under way, ready for a backward pass of its own."""
        assert self._current is not None
        step = self._current
        # Through the strategy, which prepares DDP, and through whatever the user has put around the step.
        output = step.trainer.strategy.training_step(step.batch, *step._more)
        return output["loss"] if isinstance(output, Mapping) else output

    def _with_added_terms(self, step: Step) -> Any:
        if step.output is None or not self._with_terms:
            return step.output
        total = step.loss
        for regularizer in self._with_terms:
            term = regularizer.loss(step)
            if isinstance(term, Tensor) and term.numel() != 1:
                raise InputError(
                    f"{type(regularizer).__name__}.loss should return one number, got the shape {tuple(term.shape)}. "
                    "Take its mean."
                )
            total = total if term is None else total + term
        return {**step.output, "loss": total} if isinstance(step.output, Mapping) else total
