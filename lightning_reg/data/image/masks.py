"""Telling a folder of masks from a class by what its files hold, whatever it is named."""

import re
from itertools import permutations
from pathlib import Path

import numpy as np

from lightning_reg.core.errors import InputError
from lightning_reg.data.folders import Files
from lightning_reg.data.image.decode import read_values
from lightning_reg.data.splits import Index, spread

_MOST_FOLDERS = 4
_PAIRS_COMPARED = 6
_MOST_LABELS, _FEWEST_COLOURS = 40, 100


def refuse_masks(files: Files, index: Index) -> None:
    """Refuse two "classes" whose files pair up by name and size, each picture with one of a few flat colours."""
    classes, rows = index.classes or [], index.given["train"]
    if len(classes) > _MOST_FOLDERS:
        return
    members = [rows[index.targets[rows] == number] for number in range(len(classes))]
    for (_, images), (name, masks) in permutations(zip(classes, members, strict=True), 2):
        places = spread(np.arange(len(images)), _PAIRS_COMPARED) if len(images) == len(masks) else []
        if places and all(_is_its_mask(files[images[place]], files[masks[place]]) for place in places):
            raise InputError(
                f"The folder {name!r} holds masks for the images beside it, and is not a class. "
                "Give a folder that holds a folder for each class."
            )


def _is_its_mask(image_path: str, mask_path: str) -> bool:
    stems = [Path(path).stem for path in (image_path, mask_path)]
    numbers = [re.findall(r"\d+", stem)[:1] for stem in stems]
    if not stems[1].startswith(stems[0]) and not (numbers[0] and numbers[0] == numbers[1]):
        return False
    mask = read_values(mask_path)
    if not 1 < _colours(mask) <= _MOST_LABELS:
        return False
    image = read_values(image_path)
    return image.shape[:2] == mask.shape[:2] and _colours(image) >= _FEWEST_COLOURS


def _colours(pixels: np.ndarray) -> int:
    flat = pixels.reshape(-1, pixels.shape[2])
    return len(np.unique(flat[:: max(1, len(flat) // 10_000)], axis=0))
