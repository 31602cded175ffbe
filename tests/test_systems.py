"""What differs on Windows and macOS, made to happen on any system."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.core.folder import RunFolder
from lightning_reg.core.shell import command_line
from lightning_reg.data import workers
from lightning_reg.data.loader import BatchLoader, Stages
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import load_recipe
from tests.commands import COMMAND, SMALL, environment, image_folder, on_small_data, run, table_file

TABLE = ("tabular", "data.path=t.csv", "data.target=kind", "trainer.max_epochs=3", "trainer.accelerator=cpu")


@pytest.fixture
def held_open(monkeypatch):
    """For each name, the number of times that Windows will refuse to replace a file of that name."""
    refusals, replace = {}, os.replace

    def refusing(source, target):
        if Path(target).exists() and refusals.get(name := Path(target).name):
            refusals[name] -= 1
            raise PermissionError(13, "Access is denied", str(source))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    table_file("t.csv")
    return refusals


@pytest.mark.parametrize("names", [["metrics"], ["metrics", "metrics.newer"]])
def test_metrics_that_are_open_in_a_spreadsheet_do_not_end_training(held_open, names, capsys):
    run(*TABLE, "trainer.max_epochs=1")
    Path(f"run/{names[-1]}.csv").touch()
    held_open |= {f"{name}.csv": 1000 for name in names}
    assert run("resume=run", "trainer.max_epochs=3")["epochs"] == 3
    assert f"{names[-1]}.newer.csv." in capsys.readouterr().out
    assert len(RunFolder(Path("run")).history()) == 3
    held_open.clear()
    run("resume=run")
    assert len(Path("run/metrics.csv").read_text().splitlines()) == 4
    assert [file.name for file in Path("run").glob("*.csv")] == ["metrics.csv"]


def test_a_checkpoint_that_a_scanner_reads_is_replaced_a_moment_later(held_open):
    held_open |= {"last.ckpt": 3, "best.ckpt": 3}
    run(*TABLE)
    assert (torch.load("run/last.ckpt")["epoch"], held_open) == (2, {"last.ckpt": 0, "best.ckpt": 0})


def test_a_study_whose_results_are_open_writes_them_beside(held_open):
    def tune(*rates):
        return reg.tune(load_recipe(TABLE[0], TABLE[1:]), {"optimizer.lr": rates}, refine=False, jobs=1, out="study")

    tune(0.1, 0.2)
    held_open["results.csv"] = 1000
    assert "the results are in results.newer.csv" in str(tune(0.1, 0.2, 0.3))
    assert len(Path("study/results.newer.csv").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("setting", "encoding", "shown"),
    [
        ({"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}, "utf-8", "кошка, 犬"),
        ({"PYTHONIOENCODING": "cp1251"}, "cp1251", "кошка, \\u72ac"),
    ],
    ids=["the system's", "chosen"],
)
def test_class_names_print_to_a_redirected_console_of_any_encoding(setting, encoding, shown):
    text = table_file("t.csv").read_text().replace("high", "犬").replace("low", "кошка")
    Path("t.csv").write_text(text, encoding="utf-8")
    done = subprocess.run([*COMMAND, "run", *TABLE], env=environment(**setting), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert f"There are 2 classes: {shown}." in done.stdout.decode(encoding)
    assert b"leaked" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a name is always text")
def test_a_class_folder_from_an_archive_of_another_code_page_trains():
    image_folder("photos", classes=("tea", os.fsdecode("café".encode("cp437"))))
    assert run("image", "data.path=photos", *SMALL)["classes"] == ["caf\\x82", "tea"]


WORDS = [r"resume=runs\a-1", r"resume=C:\My runs\x", "it's (1), b&c;d", "$HOME `x “y”", "猫"]


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line(*WORDS) == r"""resume=runs\a-1 "resume=C:\My runs\x" "it's (1), b&c;d" "`$HOME ``x `“y`”" 猫"""


@pytest.mark.parametrize(("shell", "platform"), [("sh", "linux"), ("pwsh", "win32")])
def test_a_real_shell_reads_the_words_back(shell, platform, monkeypatch):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    Path("echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        command = command_line(sys.executable, "echo.py", *WORDS)
    assert json.loads(subprocess.check_output([shell, "-c", command])) == WORDS


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


class Marking:
    """Each worker leaves its mark in a large array, and answers with the marks that it sees."""

    def __init__(self):
        self.marks = np.zeros(10_000, np.int64)

    def __call__(self, rows):
        self.marks[torch.utils.data.get_worker_info().id] = 1
        return self.marks.sum()


def test_spawned_workers_share_one_copy_of_the_data(spawning):
    rows = np.arange(4)
    options = {"batch_size": 2, "shuffle": False, "seed": 0, "num_workers": 2, "trainer": None}
    loader = BatchLoader(rows, rows, Stages(Marking()), **options)
    list(loader)
    assert [x for x, _ in loader] == [2, 2]


def test_spawned_workers_give_the_same_batches(spawning):
    def batches(count):
        steps = [reg.augment.RandomResizedCrop(12), reg.augment.RandAugment()]
        return list(reg.ImageDataModule("photos", transform=steps, batch_size=8, num_workers=count).train_dataloader())

    image_folder("photos")
    torch.testing.assert_close(batches(1), batches(0), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["image", "fine-tune", "albumentations", "audio", "text", "tabular", "language-model"])
def test_a_worker_is_sent_no_model(name, monkeypatch):
    parts = build(load_recipe(name, [*on_small_data(name)[1], "trainer.max_steps=1", "trainer.accelerator=cpu"]))
    parts.trainer([], enable_checkpointing=False).fit(parts.module, parts.data)
    message = workers.SharingArrays(parts.data.train_dataloader()._job).__reduce__()[1][0]
    assert not [name for name in (b"Parameter", b"Trainer", b"DataModule", b"FileImages") if name in message]


def test_few_workers_are_spawned_and_only_for_files_that_are_streamed(spawning, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    photos, crop = image_folder("photos"), reg.augment.RandomResizedCrop(12)
    held, streamed = (reg.ImageDataModule(photos, transform=crop, cache_gb=size) for size in (1, 0))
    for data in (held, streamed):
        data.trainer = trainer_on("mps")
    assert [data.train_dataloader().num_workers for data in (held, streamed)] == [0, 4]
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    assert held.train_dataloader().num_workers == (12 if sys.platform == "linux" else 0)


def trainer_on(device):
    strategy = SimpleNamespace(root_device=torch.device(device))
    return SimpleNamespace(strategy=strategy, num_devices=1, global_rank=0, world_size=1)


def test_a_failed_setting_leaves_the_folder_free_although_its_lock_cannot_be_removed(monkeypatch, capsys):
    table_file("t.csv")
    unlink = os.unlink

    def refusing(path, **options):
        if options.get("dir_fd") and path == ".lock":
            raise PermissionError(13, "The file is in use")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refusing)
    assert main(["run", *TABLE, "regularize.ema.start_step=100000", "out=run"]) == 2
    assert "EMA would first update" in capsys.readouterr().err
    assert run(*TABLE)["epochs"] == 3
