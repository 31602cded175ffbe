"""Small images early in a run, where detail is not yet of use."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.core.arguments import Positive, Share, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.strength import Strength, Tried
from lightning_reg.engine.batches import Keys, find_inputs, replaced, tensors_in
from lightning_reg.engine.packages import classes
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.run_state import callbacks_of, is_dev_run, require_length, warn
from lightning_reg.engine.step import Step

_MOST_COLOURS = 4  # tells N×H×W×C


def shrunk(images: Tensor, scale: float) -> Tensor:
    if images.ndim != 4 or not images.is_floating_point() or images.shape[3] <= _MOST_COLOURS < images.shape[1]:
        raise InputError(
            f"ProgressiveResizing needs float images of shape N×C×H×W, got {images.dtype} of shape "
            f"{tuple(images.shape)}."
        )
    size = [max(1, round(side * scale)) for side in images.shape[2:]]
    if scale >= 0.5:  # bilinear sampling still reaches every pixel
        return F.interpolate(images, size, mode="bilinear")
    return F.interpolate(images.float(), size, mode="bilinear", antialias=True).to(images.dtype)


class ProgressiveResizing(Regularizer):
    """Shrinks the training images in the first part of a run. Evaluation is always at full size.

    Args:
        scales: The shares of the height and width, smallest first. Each lasts equally long.
        until: The share of the run after which the images have their full size.
        input_key: The batch's entry with the images, or several. By default the first of a list.
    """

    entry = "progressive_resizing"
    phase = "batch"
    until = Strength(below=1, tried=Tried("linear", (0.0, 0.2, 0.4, 0.6, 0.8)))

    @checked
    def __init__(
        self, scales: tuple[Positive, ...] = (0.625, 0.75, 0.75), until: Share = 0.6, *, input_key: Keys | None = None
    ) -> None:
        if not scales or list(scales) != sorted(scales) or scales[-1] >= 1:
            raise ArgumentError(
                "scales",
                f"should go from small to large, all below 1, got {list(scales)}. The full size follows at `until`.",
            )
        self.scales, self.until, self.input_key = scales, until, input_key
        self.reset()

    def reset(self) -> None:
        self.current_scale = 1.0
        self._has_stepped = False

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_length(trainer, "ProgressiveResizing")
        stoppers = callbacks_of(trainer, classes("callbacks.EarlyStopping"))
        if not all(isinstance(stopper, Regularizer) for stopper in stoppers):
            raise InputError(
                "Lightning's EarlyStopping would end the run while ProgressiveResizing keeps the images small. "
                "Use lightning_reg.EarlyStopping, which waits."
            )

    def before_batch(self, step: Step) -> None:
        scale = 1.0
        if step.progress < self.until:
            scale = self.scales[int(step.progress / self.until * len(self.scales))]
            tensors, paths = tensors_in(step.batch), find_inputs(step.batch, self.input_key)
            step.batch = replaced(step.batch, {path: shrunk(tensors[path], scale) for path in paths})
        self.current_scale = scale

    def after_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_stepped = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.current_scale < 1 and not is_dev_run(trainer):
            warn(
                trainer,
                "The run ended while ProgressiveResizing kept the images small, so the net never trained at the size "
                "that it is evaluated at. Lower `until`, or set a length that the run reaches.",
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        about_shapes = isinstance(exception, RuntimeError | ValueError | AssertionError)
        if about_shapes and self.current_scale < 1 and not self._has_stepped:
            exception.add_note(
                f"ProgressiveResizing had shrunk these images to {self.current_scale:g} of their size. It needs a net "
                "that takes any size, and labels of whole images."
            )

    def delays_stopping(self) -> str | None:
        return "the images have their full size" if self.current_scale < 1 else None

    def logged(self) -> dict[str, Any]:
        return {"image_scale": self.current_scale}

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.current_scale}  # a resumed run may validate before its first batch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.current_scale = state_dict["scale"]
