"""albumentations and torchvision transforms, applied to one image at a time."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_reg.augment.primitives.cpu import as_batch
from lightning_reg.core.errors import InputError
from lightning_reg.data.image.decode import Tones, as_pixels
from lightning_reg.data.image.reading import Size
from lightning_reg.engine.randomness import seeded


def library_of(transform: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
    return next((name for name in ("albumentations", "torchvision") if name in packages), None)


class PerImage:
    """Maps uint8 to uint8. A `Normalize` in the pipeline is taken out, so that evaluation can share it."""

    def __init__(self, transform: Any) -> None:
        self._is_albumentations = library_of(transform) == "albumentations"
        self.statistics: tuple[Any, Any] | None = None
        transform = copy.deepcopy(transform)
        if self._is_albumentations and not hasattr(transform, "transforms"):
            from albumentations import Compose

            transform = Compose([transform])
        steps = getattr(transform, "transforms", [transform])
        for step in [step for step in steps if type(step).__name__ == "Normalize"]:
            if getattr(step, "normalization", "standard") != "standard":
                raise InputError("Only a Normalize with a fixed mean and std can also be applied in evaluation.")
            scale = getattr(step, "max_pixel_value", 255) / 255
            self.statistics = ((np.asarray(step.mean) * scale).tolist(), (np.asarray(step.std) * scale).tolist())
            steps.remove(step)
        self._transform = transform if steps else None
        self._takes_pillow = any(type(step).__name__.endswith("ToTensor") for step in steps)

    def output_size(self, channels: int) -> Size | None:
        """Return the size that the pipeline gives images of any size, if it crops or resizes them itself."""
        probes = [np.zeros((*size, channels), np.uint8) for size in ((1031, 1153), (1279, 1091))]
        with seeded(0):
            first, second = (image.shape[:2] for image in self.images(probes))
        return first if first == second else None

    def images(self, images: Iterable[np.ndarray]) -> list[np.ndarray]:
        with self._own_draws():
            return [as_pixels(self._apply(image), Tones(image.shape[2])) for image in images]

    def __call__(self, batch: Tensor) -> Tensor:
        return stacked(self.images(batch.permute(0, 2, 3, 1).numpy()))

    def _apply(self, image: np.ndarray) -> Any:
        if self._transform is None:
            return image
        image = np.array(image, order="C")  # a copy: some transforms write to their input
        if self._is_albumentations:
            return self._transform(image=image)["image"]
        if self._takes_pillow:
            result = self._transform(Image.fromarray(image.squeeze(2) if image.shape[2] == 1 else image))
        else:
            result = self._transform(torch.from_numpy(image).permute(2, 0, 1))
        # Steps that were written to follow the Normalize, such as erasing with noise, overshoot.
        return result.clamp(0, 1) if self.statistics and getattr(result, "dtype", None) == torch.float32 else result

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Tie the other libraries' generators to torch's, which the loader seeds for each batch."""
        seed = int(torch.randint(2**32, ()))
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if self._is_albumentations and self._transform is not None:
            self._transform.set_random_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def stacked(images: list[np.ndarray]) -> Tensor:
    if len({image.shape for image in images}) > 1:
        raise InputError("The transform gives images of different sizes. End it with a crop or a resize.")
    return as_batch(np.stack(images))
