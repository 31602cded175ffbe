"""Small images early in a run, where detail is not yet of use."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.callbacks.base import Regularizer, callbacks_of, is_dev_run, progress, require_length, warn
from lightning_reg.core.arguments import Positive, Share, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.engine.batch_entries import BatchRegularizer, Key, locate_inputs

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


class ProgressiveResizing(BatchRegularizer):
    """Shrinks the training images in the first part of a run. Evaluation is always at full size.

    Args:
        scales: The shares of the height and width, smallest first. Each lasts equally long.
        until: The share of the run after which the images have their full size.
        input_key: The batch's entry with the images, or several. By default the first of a list.
    """

    order = 12

    @checked
    def __init__(
        self,
        scales: tuple[Positive, ...] = (0.625, 0.75, 0.75),
        until: Share = 0.6,
        *,
        input_key: Key | list[Key] | None = None,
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
        if not all(isinstance(stopper, Regularizer) for stopper in callbacks_of(trainer, EarlyStopping)):
            raise InputError(
                "Lightning's EarlyStopping would end the run while ProgressiveResizing keeps the images small. "
                "Use lightning_reg.EarlyStopping, which waits."
            )

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        stage = int(progress(trainer, 0.5) / self.until * len(self.scales))
        scale = self.scales[stage] if stage < len(self.scales) else 1.0
        if scale < 1:
            for key in locate_inputs(batch, self.input_key):
                batch[key] = shrunk(batch[key], scale)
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

    def awaited(self) -> str | None:
        return "the images have their full size" if self.current_scale < 1 else None

    def strength(self) -> dict[str, float | Tensor]:
        return {"image_scale": self.current_scale}

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.current_scale}  # a resumed run may validate before its first batch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.current_scale = state_dict["scale"]
