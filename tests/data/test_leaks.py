"""Copies stay on one side, and only classes are taken for classes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from torchvision.datasets import ImageFolder

import lightning_reg as reg
from lightning_reg.data import copies
from tests.commands import SMALL, audio_folder, image_folder


def originals_by_split(data, paths):
    splits = (data.splits[name] for name in ("train", "val", "test"))
    return [
        {(Path(paths[row]).parent.name, Path(paths[row]).stem.removesuffix("~")) for row in rows} for rows in splits
    ]


def retagged(file, copy):
    content = file.read_bytes()
    copy.write_bytes(content[:2] + b"\xff\xfe\x00\x09holiday" + content[2:])


def with_alpha(file, copy):
    Image.open(file).convert("RGBA").save(copy)


def turned(file, copy):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(file).transpose(Image.Transpose.ROTATE_90).save(copy, exif=exif)


def converted(file, copy):
    Image.open(file).save(copy.with_suffix(".bmp"))


@pytest.mark.parametrize(
    ("suffix", "copy"),
    [("png", shutil.copy), ("jpg", retagged), ("jpg", converted), ("png", with_alpha), ("png", turned)],
)
@pytest.mark.parametrize("count", [4, 20])
@pytest.mark.parametrize("group", [None, r"(.*)\."])
def test_copies_of_a_picture_stay_on_one_side(suffix, copy, count, group):
    for file in list(image_folder("photos", count=count, suffix=suffix).glob("*/*")):
        copy(file, file.with_stem(f"{file.stem}~"))
    data = reg.ImageDataModule("photos", group=group and r"\d(\d\d~?)")
    assert sum(map(len, originals_by_split(data, data._source[0].files))) == 3 * count


def test_copies_in_a_dataset_stay_on_one_side():
    for file in list(image_folder("photos").glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem}~"))
    dataset = ImageFolder("photos")
    assert sum(map(len, originals_by_split(reg.ImageDataModule(dataset), [path for path, _ in dataset.samples]))) == 36


def test_copies_of_a_clip_stay_on_one_side():
    for file in list(audio_folder("clips").glob("*/*")):
        soundfile.write(file.with_name(f"{file.stem}~.flac"), *soundfile.read(file, dtype="int16"))
    data = reg.AudioDataModule("clips")
    assert sum(map(len, originals_by_split(data, data._source[0]))) == 36


def test_the_tags_of_a_jpeg_file_are_no_part_of_its_digest():
    first, second = sorted(image_folder("photos", suffix="jpg").glob("red/*"))[:2]
    retagged(first, Path("copy.jpg"))
    original, copy, other = copies.digest_files([str(first), "copy.jpg", str(second)])[0]
    assert original == copy != other


def test_pieces_of_large_files_tell_them_apart(monkeypatch):
    monkeypatch.setattr(copies, "_MOST_BYTES_READ", 3 * 2**17)
    content = np.random.default_rng(0).bytes(2**20)
    for name, own in (("a", content), ("b", content), ("c", content[: 2**19] + content[: 2**19])):
        Path(name).write_bytes(own)
    (a, b, c), size = copies.digest_files(["a", "b", "c"])
    assert (a == b != c, size) == (True, 3 * 2**20)


def test_a_given_split_that_holds_copies_is_pointed_out():
    image_folder("photos/train")
    shutil.copy("photos/train/red/000.png", image_folder("photos/test", count=3) / "red/copy.png")
    data = reg.ImageDataModule("photos", val_fraction=0.01)
    data.setup()
    assert data.notes == ["10% of the test split repeats training samples or groups, so its figures flatter."]


@pytest.mark.parametrize(
    "names",
    [("trainset", "testset"), ("TrainingData", "Holdout"), ("train2017", "val2017"), ("train_images", "eval", "test")],
)
def test_split_folders_under_other_names(names):
    for name in names:
        image_folder(f"photos/{name}", count=20 if name == names[0] else 2)
    data = reg.ImageDataModule("photos")
    assert (data.classes, len(data.index.given["train"]), len(data.index.given)) == (
        ["blue", "green", "red"],
        60,
        len(names),
    )


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["fold1/a", "fold1/b", "fold2/a", "fold2/b"], "not classes"),
        (["fold1", "fold2"], "not classes"),
        (["set A/a", "set A/b", "set B/a", "set B/b"], "not classes"),
        (["rest/a", "rest/b", "test/a", "test/b"], "not classes"),
        (["val", "test"], "not classes"),
        (["cat", "dog", "test/cat", "test/dog"], "not classes"),
        (["trainA", "trainB", "testA", "testB"], "not classes"),
        (["trainset", "testset"], "no class folders"),
        (["images", "masks"], "holds masks"),
        (["train_images", "train_masks"], "holds masks"),
        (["JPEGImages", "SegmentationClass"], "holds masks"),
        (["train/img", "train/gt", "test/img", "test/gt"], "holds masks"),
    ],
)
def test_what_is_not_a_class_is_not_taken_for_one(folders, message):
    image_folder("photos", folders, count=6)
    with pytest.raises(reg.InputError, match=message):
        reg.ImageDataModule("photos").setup()


@pytest.mark.parametrize(
    "classes",
    [("mask", "no_mask"), ("with_mask_images", "without_mask_images"), ("invalid", "valid"), ("set 1", "set 2")],
)
def test_classes_that_only_sound_like_it(classes):
    assert reg.ImageDataModule(image_folder("photos", classes)).classes == list(classes)


def test_masks_are_known_by_what_they_hold():
    for file in list(image_folder("photos", ["input"]).glob("*/*")):
        Path("photos/target").mkdir(exist_ok=True)
        Image.open(file).convert("L").point(lambda level: level // 100).save(f"photos/target/{file.stem}_1st.png")
    with pytest.raises(reg.InputError, match="'target' holds masks"):
        reg.ImageDataModule("photos").setup()


def test_splits_that_were_unpacked_into_a_folder_of_their_own_name():
    for name in ("seg_train", "seg_test"):
        image_folder(f"photos/{name}/{name}")
    assert reg.ImageDataModule("photos").classes == ["blue", "green", "red"]


def test_runs_inside_the_data_are_no_classes(monkeypatch):
    monkeypatch.chdir(image_folder("photos"))
    for out in ([], ["out=first"], []):
        assert reg.run("image", ["data.path=.", *SMALL, *out]).summary["classes"] == ["blue", "green", "red"]


def test_the_masks_inside_a_class_are_named_and_not_trained_on():
    image_folder("photos", ["ill/images", "ill/masks", "well"])
    shutil.copy("photos/well/000.png", "photos/well/000_mask.png")
    data = reg.ImageDataModule("photos")
    assert np.bincount(data.index.targets).tolist() == [12, 12]
    assert "13 file(s) that are masks" in data.notes[0]


def test_classes_that_all_hold_the_same_folders_are_pointed_out():
    data = reg.ImageDataModule(image_folder("photos", ["2023/cat", "2023/dog", "2024/cat", "2024/dog"]))
    assert (data.classes, "if those are the classes" in data.notes[0]) == (["2023", "2024"], True)
