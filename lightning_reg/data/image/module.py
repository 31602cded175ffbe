"""The DataModule for images."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_reg.augment import Compose, Normalize, RandomResizedCrop
from lightning_reg.augment.base import as_size
from lightning_reg.augment.normalize import Deviation, Mean
from lightning_reg.core.arguments import NonNegative, PositiveCount, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.data import workers
from lightning_reg.data.base import DataModule, Source, are_all_ours, flattened, given_splits
from lightning_reg.data.folders import scan_class_folders
from lightning_reg.data.image import sources
from lightning_reg.data.image.decode import SUFFIXES, Tones, read_values
from lightning_reg.data.image.encoder import ImageEncoder
from lightning_reg.data.image.masks import refuse_masks
from lightning_reg.data.image.per_image import PerImage, library_of, stacked
from lightning_reg.data.image.reading import CentreCrop, ImageStore, Size, WholeImage
from lightning_reg.data.image.survey import fit_tones
from lightning_reg.data.loader import Stages
from lightning_reg.data.memo import remembered
from lightning_reg.data.splits import Index, Rows, spread

_STATISTICS_SAMPLE = 256  # images, to fit the tones on, and the statistics if the training split is not in memory
# A smaller batch is augmented on the host sooner than its kernels are issued; see benchmarks/placement.py.
_VALUES_WORTH_A_GPU = 2**22


class ImageDataModule(DataModule[ImageEncoder]):
    """Class folders, a `Dataset` or a named set, as batches of normalised images.

    Args:
        path: A folder of class folders, or of `train/`, `val/` and `test/` with those inside; a `Dataset` of
            (image, label) pairs; or one of the names that `name` takes.
        image_size: A side, or (height, width). By default the size that `transform` crops to, or else that of
            the images, up to 224.
        transform: Training augmentation: a transform or a list, from `lightning_reg.augment`, albumentations or
            torchvision. Any other callable gets whole uint8 batches.
        name: A named set. With `path`, it is read from there: as published, or as class folders.
        download: Whether a named set may be fetched.
        val_path: A validation split, in the same form as `path`.
        test_path: A test split, likewise.
        group: A regular expression on file names. Files with the same match stay in one split.
        channels: By default 3 for folders, and whatever a `Dataset` gives.
        mean: With `std`, the normalisation. By default a pretrained model's own, or else the training split's.
        cache_gb: The memory that each process may use for decoded images. Splits that do not fit are streamed.
        **shared: The arguments of `DataModule`.
    """

    encoder_class = ImageEncoder

    @checked
    def __init__(
        self,
        path: Source | None = None,
        image_size: PositiveCount | tuple[PositiveCount, PositiveCount] | None = None,
        *,
        transform: Any = None,
        name: sources.Name | None = None,
        download: bool = False,
        val_path: Source | None = None,
        test_path: Source | None = None,
        group: str | None = None,
        channels: Literal[1, 3] | None = None,
        mean: Mean | tuple[Mean, ...] | None = None,
        std: Deviation | tuple[Deviation, ...] | None = None,
        cache_gb: NonNegative = 2.0,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if name is None and isinstance(path, str) and path in get_args(sources.Name) and not Path(path).exists():
            name, path = path, None  # type: ignore[assignment]
        if path is None and name is None:
            raise ArgumentError("path", "is needed: a folder that holds a folder of images for each class.")
        if (mean is None) != (std is None):
            raise ArgumentError("mean" if mean is None else "std", "is needed too: give both mean and std, or neither.")
        self.path, self.val_path, self.test_path, self.name, self.download = path, val_path, test_path, name, download
        self.image_size, self.transform, self.group, self.channels = image_size, transform, group, channels
        self.statistics: tuple[Any, Any] | None = None if mean is None else (mean, std)
        self.cache_gb = cache_gb
        self._channels_last = False
        self._stores: dict[tuple[str, Any], ImageStore] = {}

    def _read_source(self) -> tuple[sources.Images, Index]:
        given = given_splits(self.path, self.val_path, self.test_path)
        return remembered(_open, given, self.name, self.download, self.group, self._began_in)

    def _read_index(self) -> Index:
        return self._source[1]

    @cached_property
    def _steps(self) -> list[Any]:
        return [PerImage(step) if library_of(step) else step for step in flattened(self.transform)]

    @cached_property
    def _own_crop_size(self) -> Size | None:
        """The output size of a first step that takes whole images of any size."""
        first = self._steps[0] if self._steps else None
        if isinstance(first, PerImage):
            return first.output_size(self.channels or self._source[0].channels)
        return first.size if isinstance(first, RandomResizedCrop) else None

    def default_size(self) -> Size:
        """Return `image_size`, or else the size of the training images, up to 224."""
        if self.image_size is not None:
            return as_size(self.image_size)
        sizes = list(map(self._source[0].size, spread(self.splits["train"], 16)))
        if len(set(sizes)) == 1 and max(sizes[0]) <= 256:
            return sizes[0]
        return as_size(min(224, int(np.median([min(size) for size in sizes]))))

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is not None:
            self.adapt_to(self.trainer.lightning_module)
        super().setup(stage)

    def adapt_to(self, module: Any) -> None:
        self._channels_last = getattr(module, "channels_last", False)
        if self.statistics is None and getattr(module, "input_statistics", None):
            self.statistics = module.input_statistics
            vars(self).pop("encoder", None)
        self._stages.clear()

    def _forget_splits(self) -> None:
        super()._forget_splits()
        self._stores = {}

    def _crop(self) -> CentreCrop:
        size = self._own_crop_size if self.image_size is None and self._own_crop_size else self.default_size()
        # Random boxes magnify, so evaluation on the full frame would show objects smaller than training did.
        scale = getattr(self._steps[0], "scale", (0.08, 1)) if self._own_crop_size else (1, 1)
        return CentreCrop(size, 0.875 if scale[0] < 0.5 else 1.0)

    def _given_statistics(self) -> tuple[Any, Any] | None:
        given = [(step.mean, step.std) for step in self._steps if isinstance(step, Normalize)]
        given += [step.statistics for step in self._steps if isinstance(step, PerImage) and step.statistics]
        return next(iter(given), self.statistics)

    def _fit_encoder(self) -> ImageEncoder:
        crop, images = self._crop(), self._source[0]
        tones = remembered(_survey, images, self.splits["train"], self.channels or images.channels)
        statistics = self._given_statistics() or self._measure(self._training_store(crop, tones))
        mean, std = (_for_channels(values, tones.channels) for values in statistics)
        ranges = None if tones.ranges is None else list(map(list, tones.ranges))
        return ImageEncoder(list(crop.size), crop.fraction, mean, std, ranges, tones.background)

    def _continued(self, stored: ImageEncoder) -> ImageEncoder:
        crop, statistics = self._crop(), self._given_statistics() or (stored.mean, stored.std)
        mean, std = (_for_channels(values, stored.channels) for values in statistics)
        return replace(stored, size=list(crop.size), crop_fraction=crop.fraction, mean=mean, std=std)

    def _measure(self, store: ImageStore) -> tuple[np.ndarray, np.ndarray]:
        rows = self.splits["train"]
        chosen = spread(rows, _STATISTICS_SAMPLE) if store.streams else rows.tolist()
        moments = np.array([cv2.meanStdDev(np.ascontiguousarray(store.image(row))) for row in chosen])[..., 0] / 255
        means, deviations = moments[:, 0], moments[:, 1]
        return means.mean(axis=0), np.sqrt((deviations**2).mean(axis=0) + means.var(axis=0)).clip(1 / 255)

    def _store(self, split: str, form: CentreCrop | WholeImage, tones: Tones) -> ImageStore:
        if (split, form) not in self._stores:
            budget = self.cache_gb * 2**30 - sum(store.held_bytes for store in self._stores.values())
            self._stores[split, form] = remembered(
                ImageStore, self._source[0], self.splits[split], tones, form, max(0, budget)
            )
        return self._stores[split, form]

    def _training_store(self, crop: CentreCrop, tones: Tones) -> ImageStore:
        if self._own_crop_size is None:
            return self._store("train", crop, tones)
        # Twice the output's side keeps full detail for boxes down to a quarter of the area.
        held_side = 2 * max(self._own_crop_size)
        return self._store(
            "train", WholeImage() if isinstance(self._steps[0], PerImage) else WholeImage(held_side), tones
        )

    def _make_stages(self, split: str) -> Stages:
        encoder = self.encoder
        if split != "train":
            held_already = split == "clean" and ("train", encoder.crop) in self._stores
            store = self._store("train" if held_already else split, encoder.crop, encoder.tones)
            return Stages(store.batch, finish=_Finish(Compose([encoder.normalize]), self._channels_last))
        store = self._training_store(encoder.crop, encoder.tones)
        steps = list(self._steps)
        load: Callable[[Rows], Tensor] = store.batch
        if self._own_crop_size:
            first = steps.pop(0)
            load = (
                partial(_each_whole, store, first)
                if isinstance(first, PerImage)
                else partial(store.cropped_batch, first)
            )
        in_floats = next(
            (i for i, s in enumerate(steps) if getattr(s, "stage", "") in ("normalize", "mix")), len(steps)
        )
        on_host = max((i + 1 for i, step in enumerate(steps) if isinstance(step, PerImage)), default=0)
        if on_host > in_floats:
            raise ArgumentError("transform", "albumentations and torchvision steps go before Normalize and mixing.")
        finish = Compose([encoder.normalize, *(step for step in steps[in_floats:] if not isinstance(step, Normalize))])
        batched = steps[on_host:in_floats]
        is_large = self.batch_size * encoder.channels * math.prod(encoder.size) >= _VALUES_WORTH_A_GPU
        return Stages(
            Compose([load, *steps[:on_host]]),
            Compose(batched),
            _Finish(finish, self._channels_last),
            on_cuda=is_large or not are_all_ours(batched),
        )

    def _streams(self, split: str) -> bool:
        if any(store.streams for (name, _), store in self._stores.items() if name == split):
            return True
        # On a CPU the net needs the cores. Spawning takes seconds, and a script that is written for it.
        on_accelerator = self.trainer is not None and self.trainer.strategy.root_device.type != "cpu"
        by_image = self._own_crop_size or any(isinstance(step, PerImage) for step in self._steps)
        return bool(split == "train" and by_image and on_accelerator and not workers.are_spawned())


def _open(
    given: dict[str, Any], name: sources.Name | None, download: bool, group: str | None, began_in: int
) -> tuple[sources.Images, Index]:
    path = given.get("train")
    if name is not None and not isinstance(path, Dataset):
        others = {split: source for split, source in given.items() if split != "train"}
        given = (sources.named_set(name, path, download) or {"train": path}) | others
    are_folders = [isinstance(source, str | Path) for source in given.values()]
    if all(are_folders):
        files, index = scan_class_folders(given, SUFFIXES, group, read_values, began_in)
        if began_in > 1:
            refuse_masks(files, index)
        return sources.FileImages(files, 1 if name == "fashion-mnist" else 3), index
    if any(are_folders) or group:
        raise ArgumentError("group" if group else "path", "needs every split to be a folder of class folders.")
    return sources.from_datasets(given, began_in)


def _survey(images: sources.Images, rows: Rows, channels: int) -> Tones:
    with torch.random.fork_rng(devices=[]):
        return fit_tones(map(images.look, spread(rows, _STATISTICS_SAMPLE)), channels)


class _Finish:
    def __init__(self, steps: Compose, channels_last: bool) -> None:
        self._steps, self._channels_last = steps, channels_last

    def __call__(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self._steps(x, y)
        # The layout passes through convolutions, and would break a `view` in a module that does not expect it.
        return x if self._channels_last else x.clone(memory_format=torch.contiguous_format), y


def _each_whole(store: ImageStore, transform: PerImage, rows: Rows) -> Tensor:
    return stacked(transform.images(map(store.image, rows.tolist())))


def _for_channels(values: Any, channels: int) -> list[float]:
    values = np.ravel(values).astype(float)
    return (values if len(values) == channels else np.full(channels, values.mean())).tolist()
