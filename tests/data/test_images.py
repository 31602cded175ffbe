import gzip
import os
import pickle
import shutil
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import albumentations as A
import albumentations.pytorch
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import lightning_reg as reg
from lightning_reg import augment
from lightning_reg.data.image.decode import Tones, read_image
from tests.commands import image_folder, python
from tests.data.batches import everything, same


def read(path):
    return read_image(str(path), Tones(3), lambda height, width: 1)


def test_class_folders_are_split_and_normalised_by_the_training_split_alone():
    data = reg.ImageDataModule(image_folder("photos", count=20))
    x, y = everything(data.train_dataloader())
    assert data.classes == ["blue", "green", "red"]
    assert [len(data.splits[name]) for name in ("train", "val", "test")] == [45, 6, 9]
    assert x.shape == (45, 3, 20, 20)
    assert x.is_contiguous()
    assert x.mean(dim=(0, 2, 3)).tolist() == pytest.approx([0] * 3, abs=1e-4)
    assert x.std(dim=(0, 2, 3)).tolist() == pytest.approx([1] * 3, abs=1e-4)
    pixels = data.encoder.display(x).mean(axis=(1, 2))
    assert (2 - pixels.argmax(axis=1)).tolist() == y.tolist()


def test_given_splits_are_kept_and_a_missing_class_shifts_no_label():
    image_folder("photos/Train")
    image_folder("photos/valid", classes=("blue", "green"), count=2)
    image_folder("photos/test", count=3)
    shutil.rmtree("photos/test/blue")
    data = reg.ImageDataModule("photos")
    assert len(data.splits["train"]) == 36
    assert everything(data.val_dataloader())[1].tolist() == [0, 0, 1, 1]
    assert everything(data.test_dataloader())[1].tolist() == [1, 1, 1, 2, 2, 2]


def test_split_folders_may_have_longer_names():
    for split in ("seg_train", "Test_Set"):
        image_folder(f"photos/{split}")
    assert reg.ImageDataModule("photos").classes == ["blue", "green", "red"]
    assert reg.ImageDataModule(image_folder("lab", ("test tube", "toy train"))).classes == ["test tube", "toy train"]


def test_train_can_be_a_class():
    assert reg.ImageDataModule(image_folder("vehicles", ("bus", "car", "train"))).classes == ["bus", "car", "train"]


def test_a_folder_as_people_have_it_gives_what_a_clean_one_gives():
    names = ("café au lait", "green", "red")
    clean = reg.ImageDataModule(image_folder("a", names))
    image_folder("b", (unicodedata.normalize("NFD", names[0]), *names[1:]))
    for file in Path("b/green").iterdir():
        file.rename(file.with_suffix(".PNG"))
    Path("b/red/2024/summer").mkdir(parents=True)
    for file in sorted(Path("b/red").glob("*.png"))[6:]:
        file.rename(Path("b/red/2024/summer", file.name))
    for junk in (
        "red/.DS_Store",
        "red/._000.png",
        "red/Thumbs.db",
        "red/notes.txt",
        "__MACOSX/red/a.png",
        ".ipynb_checkpoints/a.png",
    ):
        Path("b", junk).parent.mkdir(parents=True, exist_ok=True)
        Path("b", junk).write_text("junk")
    Path("b/red/loop").symlink_to(Path("b/red").absolute())
    messy = reg.ImageDataModule("b")
    assert messy.classes == clean.classes
    same(messy.train_dataloader(), clean.train_dataloader())


def test_every_kind_of_file_gives_the_same_pixels():
    grey = np.random.default_rng(0).integers(0, 256, (6, 9), np.uint8)
    plain, colour = Image.fromarray(grey), np.dstack([grey] * 3)
    kinds = {
        "grey.png": plain,
        "deep.png": Image.fromarray(grey.astype(np.uint16) * 257),
        "deep.tif": Image.fromarray(grey.astype(np.uint16) * 257),
        "float.tif": Image.fromarray(grey / np.float32(255)),
        "palette.gif": plain.convert("P"),
        "alpha.png": plain.convert("RGBA"),
        "cmyk.tif": plain.convert("CMYK"),
    }
    for name, image in kinds.items():
        image.save(name)
        np.testing.assert_array_equal(read(name), colour, name)
    exif = Image.Exif()
    exif[274] = 6
    plain.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    np.testing.assert_array_equal(read("turned.png"), colour)
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save("clear.png")
    assert (read("clear.png") == 255).all()


def test_real_files(real_data):
    upright, *turned = (read(real_data / f"formats/exif/Landscape_{n}.jpg").astype(float) for n in range(1, 9))
    assert all(np.median(np.abs(image - upright)) < 4 for image in turned)  # each shows its own number
    cmyk, rgb = (read(real_data / f"formats/jpeg/pil_sample_{mode}.jpg").astype(float) for mode in ("cmyk", "rgb"))
    assert np.abs(cmyk - rgb).mean() < 30
    for file in (real_data / "formats/png").glob("*.png"):
        assert read(file).shape[2] == 3
    for name in ("0g16", "2c16", "4a16", "6a16", "3p04"):
        interlaced, plain = (read(real_data / f"formats/png/bas{kind}{name}.png") for kind in "in")
        np.testing.assert_array_equal(interlaced, plain)
        assert len(np.unique(plain)) > 3


@pytest.mark.parametrize("options", [{}, {"cache_gb": 0, "num_workers": 1}], ids=["held", "streamed"])
@pytest.mark.parametrize(("keep", "cause"), [(0, "damaged, or not an image"), (700, "")])
def test_a_damaged_file_is_named(options, keep, cause):
    image_folder("photos/train", size=(40, 40), suffix="jpg")
    file = Path("photos/train/red/003.jpg")
    file.write_bytes(file.read_bytes()[:keep])
    data = reg.ImageDataModule("photos", 16, mean=0.5, std=0.2, **options)
    with pytest.raises(reg.InputError, match=rf"^Cannot read the image 'photos/train/red/003.jpg'.*{cause}"):
        [list(data.loader(split)) for split in ("train", "val", "test")]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    Path("huge.ppm").write_bytes(f"P6 {side} {side} 255\n".encode())
    with pytest.raises(reg.InputError, match="more than 175,000,000 pixels"):
        read("huge.ppm")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("photos/train/purple").mkdir(), "'photos/train/purple' is empty"),
        (lambda: image_folder("photos/test", ("Red",)), "'red' is spelt 'Red'"),
        (lambda: image_folder("photos/extra"), "'photos/extra' lies beside train/"),
        (lambda: shutil.copytree("photos/train/red", "photos/test"), "'photos/test' has no class folders"),
        (lambda: Path("photos").rename("photo"), "'photos' does not exist. Did you mean 'photo'"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(change, message):
    image_folder("photos/train")
    change()
    with pytest.raises(reg.InputError, match=message):
        reg.ImageDataModule("photos").setup()


def test_files_that_are_not_used_are_mentioned():
    image_folder("photos")
    Path("photos/red/raw.cr2").touch()
    with pytest.warns(UserWarning, match=r"raw\.cr2"):
        reg.ImageDataModule("photos").setup()


def augmented(**options):
    transform = options.pop(
        "transform", [augment.RandomResizedCrop(12), augment.RandAugment(), augment.MixUp(num_classes=3)]
    )
    return reg.ImageDataModule("photos", batch_size=8, transform=transform, **options)


PIPELINES = {
    "ours": [augment.RandomResizedCrop(12), augment.RandAugment(), augment.MixUp(num_classes=3)],
    "albumentations": A.Compose([A.RandomCrop(12, 12), A.RandomBrightnessContrast(p=1)]),
    "one albumentations step": A.RandomBrightnessContrast(p=1),
    "torchvision": [v2.RandomCrop(12), augment.RandomHorizontalFlip(), v2.ColorJitter(0.5)],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_draws_differ_by_sample_and_epoch_repeat_from_the_seed_and_ignore_the_workers(name):
    image_folder("photos")
    for file in Path("photos").glob("*/*.png"):
        if file != Path("photos/blue/000.png"):
            shutil.copy("photos/blue/000.png", file)
    state = torch.get_rng_state()
    loader, with_workers, other_seed = (
        augmented(transform=PIPELINES[name], **o).train_dataloader() for o in ({}, {"num_workers": 2}, {"seed": 1})
    )
    epochs = [everything(loader) for _ in range(2)]
    torch.testing.assert_close([everything(with_workers) for _ in range(2)], epochs, rtol=0, atol=0)
    seen = torch.cat([x for x, _ in (*epochs, everything(other_seed))])
    assert len(seen.unique(dim=0)) > 0.95 * len(seen)
    assert torch.equal(torch.get_rng_state(), state)


def test_evaluation_is_never_augmented():
    image_folder("photos")
    data, plain = augmented(transform=[augment.RandAugment(), v2.RandomInvert(1)]), augmented(transform=None)
    for split in ("val", "test", "clean"):
        same(data.loader(split), plain.loader(split))


@pytest.mark.parametrize(
    "pipeline",
    [
        A.Compose([A.Resize(10, 10), A.Normalize(0.5, 0.25), A.pytorch.ToTensorV2()]),
        v1.Compose([v1.Resize(10), v1.CenterCrop(10), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.25] * 3)]),
        v2.Compose([v2.Resize((10, 10)), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]),
        [augment.Normalize(0.5, 0.25)],
    ],
)
def test_a_pipelines_own_normalisation_serves_evaluation_too(pipeline):
    for name, level in (("dark", 51), ("light", 204)):
        Path("photos", name).mkdir(parents=True)
        for place in range(8):
            Image.new("L", (10, 10), level).save(f"photos/{name}/{place}.png")
    data = pickle.loads(pickle.dumps(augmented(transform=pipeline)))
    for split in ("train", "val"):
        x, y = everything(data.loader(split))
        torch.testing.assert_close(x, (y * 2.4 - 1.2).view(-1, 1, 1, 1).expand(-1, 3, 10, 10))


def test_large_photographs_of_mixed_sizes_give_much_the_same_streamed_or_held():
    rng = np.random.default_rng(0)
    for place in range(16):
        Path(f"photos/{place % 2}").mkdir(parents=True, exist_ok=True)
        smooth = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize(
            tuple(rng.integers(200, 700, 2).tolist())
        )
        smooth.save(f"photos/{place % 2}/{place}.jpg", quality=95)
    whole = [augment.RandomResizedCrop(24, scale=(1, 1), ratio=(1, 1))]
    held, streamed = (augmented(transform=whole, mean=0, std=1, num_workers=0, cache_gb=budget) for budget in (1, 0))
    same(held.train_dataloader(), streamed.train_dataloader(), atol=0.12)
    same(held.val_dataloader(), streamed.val_dataloader())
    assert (held._streams("train"), streamed._streams("train")) == (False, True)
    assert read_image("photos/0/0.jpg", Tones(3), lambda height, width: 5).shape[0] == -(
        -Image.open("photos/0/0.jpg").height // 4
    )


def test_datasets_of_any_kind():
    folder = reg.ImageDataModule(image_folder("photos"))
    for dataset in (ImageFolder("photos"), ImageFolder("photos", v1.ToTensor()), ImageFolder("photos", np.asarray)):
        data = reg.ImageDataModule(dataset)
        assert data.classes == folder.classes
        same(data.train_dataloader(), folder.train_dataloader())
    with pytest.raises(reg.InputError, match="Leave normalisation to the DataModule"):
        reg.ImageDataModule(TensorDataset(torch.randn(20, 3, 4, 4), torch.arange(20) % 2)).setup()


def test_a_dataset_that_augments_is_not_frozen():
    data = reg.ImageDataModule(ImageFolder(image_folder("photos"), v1.ColorJitter(0.5)), num_workers=0)
    loader = data.train_dataloader()
    first, second = (everything(loader)[0].sum(dim=(1, 2, 3)).sort().values for _ in range(2))
    assert not torch.allclose(first, second)


def test_named_sets():
    digits = reg.ImageDataModule("digits")
    assert (digits.num_classes, everything(digits.test_dataloader())[0].shape[1:]) == (10, (1, 8, 8))
    Path("fashion").mkdir()
    for stem, count in (("train", 40), ("t10k", 10)):
        labels = np.arange(count, dtype=np.uint8) % 10
        Path(f"fashion/{stem}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + labels.repeat(784).tobytes())
        )
        Path(f"fashion/{stem}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    fashion = reg.ImageDataModule("fashion", name="fashion-mnist", mean=0, std=1)
    x, y = everything(fashion.test_dataloader())
    assert fashion.classes[9] == "Ankle boot"
    assert (x[:, 0, 5, 5] * 255).round().tolist() == y.tolist() == list(range(10))
    assert reg.ImageDataModule(image_folder("cifar"), name="cifar10", download=True).num_classes == 3


def test_cifar_in_its_published_form(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", os.getcwd())  # noqa: PTH109
    with pytest.raises(reg.InputError, match="not on disk, and `download` is off"):
        reg.ImageDataModule("cifar100").setup()
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda path, md5: Path(path).exists())
    Path("cifar-100-python").mkdir()
    batch = {"data": np.arange(12, dtype=np.uint8).repeat(3072).reshape(12, -1), "fine_labels": [0, 1] * 6}
    for name, content in (("train", batch), ("test", batch), ("meta", {"fine_label_names": ["apple", "bee"]})):
        Path("cifar-100-python", name).write_bytes(pickle.dumps(content))
    data = reg.ImageDataModule("cifar-100-python", name="cifar100")
    assert (data.classes, everything(data.test_dataloader())[0].shape) == (["apple", "bee"], (12, 3, 32, 32))


def test_nothing_heavy_is_imported_until_it_is_used():
    script = "import sys, lightning; old = {*sys.modules}; from lightning_reg import EMA; print(*{*sys.modules} - old)"
    assert not {"timm", "albumentations", "wandb", "sklearn", "numba", "cv2"} & set(python("-c", script).stdout.split())


def test_on_an_accelerator_other_than_cuda_images_are_augmented_on_the_host():
    image_folder("photos")
    devices = []
    data = augmented(
        transform=[augment.RandomResizedCrop(12), lambda x: devices.append(x.device.type) or x, augment.RandAugment()],
        num_workers=0,
    )
    data.trainer = SimpleNamespace(
        global_rank=0, world_size=1, strategy=SimpleNamespace(root_device=torch.device("meta"))
    )
    x, y = next(iter(data.train_dataloader()))
    assert (devices, x.device.type, y.device.type, x.shape) == (["cpu"], "meta", "meta", (8, 3, 12, 12))
