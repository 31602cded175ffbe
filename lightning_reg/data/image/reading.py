"""Reading rows into a batch of one size, from memory where they fit and from their source where they do not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_reg.augment import RandomResizedCrop
from lightning_reg.augment.primitives.cpu import as_batch, resize_into
from lightning_reg.data.image.decode import Reduction, Tones
from lightning_reg.data.image.sources import FileImages, Images
from lightning_reg.data.splits import Rows, spread
from lightning_reg.data.threads import in_threads

Size = tuple[int, int]


@dataclass(frozen=True)
class CentreCrop:
    """Takes the largest central box of the output's shape, times `fraction`, and resizes it."""

    size: Size
    fraction: float = 1.0

    def reduction(self, height: int, width: int) -> float:
        return self.fraction * min(height / self.size[0], width / self.size[1])

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if image.shape[:2] == self.size and self.fraction == 1:
            return image
        height, width = image.shape[:2]
        box_height, box_width = (max(1, round(side * self.reduction(height, width))) for side in self.size)
        top, left = (height - box_height) // 2, (width - box_width) // 2
        return _resized(image[top : top + box_height, left : left + box_width], self.size)


@dataclass(frozen=True)
class WholeImage:
    """Keeps all of an image, with its shorter side brought down to at most `side`."""

    side: float = math.inf

    def reduction(self, height: int, width: int) -> float:
        return min(height, width) / self.side

    def __call__(self, image: np.ndarray) -> np.ndarray:
        factor = self.reduction(*image.shape[:2])
        return (
            image if factor <= 1 else _resized(image, (round(image.shape[0] / factor), round(image.shape[1] / factor)))
        )


def _resized(image: np.ndarray, size: Size) -> np.ndarray:
    out = np.empty((*size, image.shape[2]), np.uint8)
    resize_into(image, out)
    return out


class ImageStore:
    """The images of one split, each brought into `form`."""

    def __init__(self, source: Images, rows: Rows, tones: Tones, form: CentreCrop | WholeImage, budget: float) -> None:
        self._source, self._tones, self._form = source, tones, form
        self._rows = np.unique(rows)
        self._held: np.ndarray | list[np.ndarray] | None = None
        probes = spread(self._rows, 1 if isinstance(form, CentreCrop) else 16) if budget else []
        image_bytes = np.mean([self._decode(row).nbytes for row in probes]) if len(probes) else math.inf
        self.held_bytes = 0.0
        if source.repeatable and image_bytes * len(self._rows) <= budget:
            self.held_bytes = float(image_bytes * len(self._rows))
            self._held = self._hold()
            del self._source  # or it would be sent to workers too

    @property
    def streams(self) -> bool:
        return self._held is None

    def _hold(self) -> np.ndarray | list[np.ndarray]:
        each = in_threads if isinstance(self._source, FileImages) else map  # a user's Dataset may not be thread-safe
        if isinstance(self._form, WholeImage):
            return list(each(self._decode, self._rows.tolist()))
        held = np.empty((len(self._rows), *self._form.size, self._tones.channels), np.uint8)

        def fill(place: int) -> None:
            held[place] = self._decode(int(self._rows[place]))

        for _ in each(fill, range(len(held))):
            pass
        return held

    def _decode(self, row: int) -> np.ndarray:
        return self._form(self._source.read(row, self._tones, self._form.reduction))

    def image(self, row: int, reduction: Reduction | None = None) -> np.ndarray:
        """Return one image. A streamed one is decoded only as finely as `reduction` asks."""
        if self._held is None:
            return self._source.read(row, self._tones, reduction) if reduction else self._decode(row)
        return self._held[np.searchsorted(self._rows, row)]

    def batch(self, rows: Rows) -> Tensor:
        if isinstance(self._held, np.ndarray):
            return as_batch(self._held.take(np.searchsorted(self._rows, rows), axis=0))
        return as_batch(np.stack([self.image(row) for row in rows.tolist()]))

    def cropped_batch(self, crop: RandomResizedCrop, rows: Rows) -> Tensor:
        """Return a random box of each whole image, resized."""
        out = np.empty((len(rows), *crop.size, self._tones.channels), np.uint8)
        if self.streams:
            pieces: Iterable[np.ndarray] = (self._streamed_box(crop, row) for row in rows.tolist())
        else:
            images = [self.image(row) for row in rows.tolist()]
            boxes = crop.boxes(*np.array([image.shape[:2] for image in images]).T).tolist()
            pieces = (i[top : top + h, left : left + w] for i, (top, left, h, w) in zip(images, boxes, strict=True))
        for piece, target in zip(pieces, out, strict=True):
            resize_into(piece, target, crop.interpolation, crop.antialias)
        return as_batch(out)

    def _streamed_box(self, crop: RandomResizedCrop, row: int) -> np.ndarray:
        shares: list[float] = []

        def draw_box(height: int, width: int) -> float:
            box = crop.boxes(np.array([height]), np.array([width]))[0]
            shares.extend(box / (height, width, height, width))
            return min(box[2] / crop.size[0], box[3] / crop.size[1])

        image = self.image(row, draw_box)
        top, left, height, width = (
            round(share * side) for share, side in zip(shares, image.shape[:2] * 2, strict=True)
        )
        return image[top : top + height, left : left + width]
