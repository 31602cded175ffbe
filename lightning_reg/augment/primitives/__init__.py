"""The work on pixels, once for the CPU (Numba and OpenCV) and once for any device (torch).

Primitives draw nothing and check nothing. They never write to their input, and return new tensors.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from lightning_reg.augment.primitives import device
from lightning_reg.augment.primitives.plans import Array, Mixing, Noise, Scaling, Step, Windows


class Primitives(Protocol):
    """Images are uint8 N×C×H×W and come back channels-last. Boxes are N×4 (top, left, height, width)."""

    def crop(self, images: Tensor, windows: Windows, flips: Array) -> Tensor:
        """Cut out the windows, and mirror."""

    def resized_crop(
        self, images: Tensor, boxes: Array, flips: Array, size: tuple[int, int], interpolation: str, antialias: bool
    ) -> Tensor:
        """Cut out the boxes, resize them, and mirror."""

    def edit(self, images: Tensor, steps: Sequence[Step]) -> Tensor:
        """Apply the steps in order."""

    def weighted_sum(self, batches: Sequence[Tensor], weights: Array) -> Tensor:
        """Sum K batches of images with N×K weights."""

    def add_noise(self, images: Tensor, noise: Noise, clip: bool) -> Tensor:
        """Add int16 noise, and clip or wrap around."""

    def erase(self, images: Tensor, boxes: Array, value: tuple[float, ...] | Noise) -> Tensor:
        """Fill the boxes with a value for each channel, or with noise. Floats keep their memory format."""

    def normalize(self, images: Tensor, scaling: Scaling, mixing: Mixing | None = None) -> Tensor:
        """Scale to float32, and mix on the way."""

    def mix(self, batch: Tensor, mixing: Mixing) -> Tensor:
        """Mix a batch of any rank. It keeps its dtype and memory format."""


def for_batch(batch: Tensor) -> Primitives:
    """The implementation that suits the batch. Only the torch one carries gradients."""
    if batch.is_cpu and not batch.requires_grad:
        from lightning_reg.augment.primitives import cpu  # Numba and OpenCV take half a second to import

        return cpu
    return device
