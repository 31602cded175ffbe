"""Images as evaluation and prediction see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_reg.augment import Normalize
from lightning_reg.augment.primitives.cpu import as_batch
from lightning_reg.data.encoder import Encoder, Names
from lightning_reg.data.folders import input_batches
from lightning_reg.data.image.decode import SUFFIXES, WHITE, Tones, as_pixels, read_image
from lightning_reg.data.image.reading import CentreCrop
from lightning_reg.data.paths import Opening
from lightning_reg.data.threads import in_threads


@dataclass
class ImageEncoder(Encoder):
    kind = "image"

    size: list[int]
    crop_fraction: float
    mean: list[float]
    std: list[float]
    ranges: list[list[float]] | None = None  # see `Tones`
    background: int = WHITE

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def tones(self) -> Tones:
        ranges = self.ranges and tuple((low, high) for low, high in self.ranges)
        return Tones(self.channels, ranges or None, self.background)

    @property
    def crop(self) -> CentreCrop:
        return CentreCrop((self.size[0], self.size[1]), self.crop_fraction)

    @property
    def normalize(self) -> Normalize:
        return Normalize(tuple(self.mean), tuple(self.std))

    def batches(self, source: Any, batch_size: int, opening: Opening | None = None) -> Iterator[tuple[Names, Tensor]]:
        crop, normalize, tones = self.crop, self.normalize, self.tones

        def read(item: Any) -> np.ndarray:
            is_file = isinstance(item, str | Path)
            return crop(read_image(str(item), tones, crop.reduction) if is_file else as_pixels(item, tones))

        for names, items in input_batches(source, SUFFIXES, batch_size):
            yield names, normalize(as_batch(np.stack(in_threads(read, items))))

    def example(self) -> Tensor:
        return torch.randn(2, self.channels, *self.size, generator=torch.Generator().manual_seed(0))

    def model_args(self) -> dict[str, Any]:
        return {"in_chans": self.channels, "img_size": self.size}

    def display(self, x: Tensor) -> np.ndarray:
        pixels = x.permute(0, 2, 3, 1).numpy() * self.std + self.mean
        return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
