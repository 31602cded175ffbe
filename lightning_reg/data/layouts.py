"""Telling what the folders of a data set stand for: splits, classes, or images and their masks."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_reg.core.errors import InputError
from lightning_reg.data.names import words_in
from lightning_reg.data.notes import listed, note

_SPLIT_WORDS = {
    "train": "train|training",
    "val": "val|valid|validate|validation|dev",
    "test": "test|testing|eval|evaluation|holdout",
}
_FILLERS = "set|sets|data|dataset|split|images?|imgs?|photos|audio|clips|files|samples"
_PART = re.compile(r"(fold|split) ?\d+|.*\b(learn|learning|entrainement|entrenamiento|treino|prueba|teste)\b.*")
_NUMBERED_PART = re.compile(r"(data )?(part|set|batch|chunk|shard|subset) ?(\d+|[a-z])")
_IMAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "frames", "input", "inputs", "rgb"}
_MASK_WORDS = {"mask", "masks", "label", "labels", "annotation", "annotations", "gt", "truth", "trimaps"}
_MASK_WORDS |= {"segmentation", "segmentations", "groundtruth"}

Listing = Mapping[Path, Sequence[str]]  # folders, with the names of those in each


def _split_named_by(folder: Path, holds_classes: bool) -> str | None:
    """Take `trainset`, `seg_train` and `Test_Set` too, but not a class such as `test tube`, which holds files."""
    words = [word for word in words_in(folder.name) if not re.fullmatch(rf"{_FILLERS}|\d+", word)]
    splits = [s for s, names in _SPLIT_WORDS.items() for w in words if re.fullmatch(f"({names})({_FILLERS})?", w)]
    return splits[0] if len(splits) == 1 and (len(words) == 1 or holds_classes) else None


def split_folders(root: Path, folders: Listing) -> dict[str, Path]:
    """Return the folder of each split. `folders` are those in `root` that hold samples."""
    refuse_masks(list(folders))
    named: dict[str, list[Path]] = {}
    for folder, inner in folders.items():
        named.setdefault(_split_named_by(folder, len(inner) > 1) or "", []).append(folder)
    others = named.pop("", [])
    # Among vehicles, "train" is a class. It is a split when it is not one of several ordinary folders.
    if "train" not in named or (others and len(named) == 1 and not folders[named["train"][0]]):
        _refuse_parts(folders, has_split_names=bool(named), are_all_splits=not others)
        return {"train": root}
    if "val" not in named and len(named.get("test", ())) == 2 and named["test"][0].name.lower().startswith("eval"):
        named["val"] = [named["test"].pop(0)]
    for first, second, *_ in (twins for twins in named.values() if len(twins) > 1):
        raise InputError(f"Both {str(first)!r} and {str(second)!r} name the same split. Keep one.")
    if others:
        raise InputError(
            f"{str(others[0])!r} lies beside {named['train'][0].name}/, but is not val/ or test/. Move it."
        )
    return {split: named[split][0] for split in _SPLIT_WORDS if split in named}


def _refuse_parts(folders: Listing, has_split_names: bool, are_all_splits: bool) -> None:
    """Refuse folders that divide the data, where none of them is named as the training split."""
    if len(folders) < 2:
        return
    names, first = [folder.name for folder in folders], next(iter(folders.values()))
    spoken = [" ".join(words_in(name)) for name in names]
    hold_the_same = len(first) > 1 and all(set(inner) == set(first) for inner in folders.values())
    is_a_part = has_split_names or any(map(_PART.fullmatch, spoken)) or all(map(_NUMBERED_PART.fullmatch, spoken))
    holds_its_siblings = any(
        _split_named_by(f, False) and set(inner) & set(names) - {f.name} for f, inner in folders.items()
    )
    # As in trainA, trainB, testA and testB.
    rests = [{re.sub(rf"\b({words})\b", "*", name) for name in spoken} - set(spoken) for words in _SPLIT_WORDS.values()]
    come_in_pairs = bool(rests[0] & (rests[1] | rests[2]))
    are_parts = are_all_splits or all(map(_PART.fullmatch, spoken)) or (hold_the_same and is_a_part)
    if are_parts or holds_its_siblings or come_in_pairs:
        raise InputError(
            f"The folders {listed(names)} are splits or parts of the data, not classes. Name them train/, val/ and "
            "test/, each with a folder for each class, or give them as data.path, data.val_path and data.test_path."
        )
    if hold_the_same:
        note(
            f"The classes are {listed(names)}. The folders {listed(first)} in each of them are not told apart; "
            "if those are the classes, move them up."
        )


def mask_folders(folders: Sequence[Path]) -> list[Path]:
    """Return those that hold the masks of a folder of images beside them. Alone, `mask/` may well be a class."""
    words = {folder: set(words_in(folder.name)) for folder in folders}
    masks = [folder for folder in folders if words[folder] & _MASK_WORDS]
    return masks if any(words[folder] & _IMAGE_WORDS for folder in folders if folder not in masks) else []


def refuse_masks(folders: Sequence[Path]) -> None:
    masks = mask_folders(folders)
    if masks and all(set(words_in(f.name)) & (_IMAGE_WORDS | _MASK_WORDS) for f in folders):
        raise InputError(
            f"{str(masks[0])!r} holds masks or labels for the images beside it, and is not a class. "
            "Give a folder that holds a folder for each class."
        )


def without_masks(files: list[str]) -> list[str]:
    """Return a class's files but for the masks of its images: in a folder such as `masks/`, or named `*_mask`."""
    siblings: dict[Path, list[Path]] = {}
    for folder in map(Path, set(map(os.path.dirname, files))):
        siblings.setdefault(folder.parent, []).append(folder)
    masks = {mask for folders in siblings.values() for mask in mask_folders(folders)}
    if not masks and not any("mask" in file[-20:].lower() for file in files):
        return files
    stems = {str(Path(file).with_suffix("")) for file in files}

    def is_a_mask(file: Path) -> bool:
        named = re.fullmatch(r"(.+)[-_ ]mask(_\d+)?", str(file.with_suffix("")), re.IGNORECASE)
        return file.parent in masks or bool(named and named[1] in stems)

    return [file for file in files if not is_a_mask(Path(file))]
