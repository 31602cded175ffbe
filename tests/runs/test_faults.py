"""Faults made to happen to the real command."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import torch

from lightning_reg.cli import main
from tests.commands import COMMAND, SMALL, environment, image_folder, outcome, run
from tests.toys import assert_same

IMAGE = (
    "image",
    "data.path=photos",
    *SMALL,
    "trainer.max_epochs=6",
    "regularize.fault.class_path=tests.runs.saboteur.Saboteur",
)


@pytest.fixture(autouse=True)
def _photos():
    image_folder("photos")


@pytest.fixture(scope="module")
def unbroken_run(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("unbroken")):
        image_folder("photos")
        run(*IMAGE)
        return Path("run").absolute()


@pytest.fixture(scope="module")
def unbroken(unbroken_run):
    return outcome(unbroken_run)


@pytest.fixture(scope="module")
def unbroken_metrics(unbroken_run):
    return (unbroken_run / "metrics.csv").read_text()


def sabotaged(fault, *more):
    command = [*COMMAND, "run", *IMAGE, *more, "out=run"]
    return subprocess.run(command, env=environment(FAULT=fault), capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("fault", "more", "code", "message"),
    [
        ("SIGINT@10", [], 130, "Stopped."),
        ("SIGTERM@10", [], 143, "Stopped."),
        ("SIGTERM@12", [], 143, "Stopped."),
        ("SIGHUP@10", [], 129, "Stopped."),
        ("SIGKILL@2", [], -9, ""),
        ("save@9", [], -9, ""),
        ("disk@9", [], 1, ".ckpt': File too large."),
        ("worker@6", ["data.num_workers=1"], 1, "DataLoader worker"),
    ],
)
def test_a_broken_run_says_what_to_do_and_resumes_bit_for_bit(unbroken, unbroken_metrics, fault, more, code, message):
    done = sabotaged(fault, *more)
    assert done.returncode == code, done.stderr
    assert message in done.stderr
    assert "Traceback" not in done.stderr or fault.startswith("worker")
    assert code < 0 or "Continue with: lightning-reg run resume=run" in done.stderr
    assert Path("run/last.ckpt").exists() == Path("run/best.ckpt").exists() == (fault != "SIGKILL@2")
    run("resume=run")
    assert_same(outcome(), unbroken)
    assert Path("run/metrics.csv").read_text() == unbroken_metrics
    assert not list(Path("run").glob(".*"))


def test_a_rank_that_dies_ends_the_run_without_a_hang():
    done = sabotaged("rank@5", "trainer.accelerator=cpu", "trainer.devices=2")
    assert done.returncode != 0
    assert "resume=run" in done.stderr
    assert run("resume=run", "trainer.devices=1")["epochs"] == 6


def test_a_loss_that_turns_nan_ends_the_run_with_the_best_weights(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "nan@10")
    summary = run(*IMAGE)
    assert (summary["diverged"], summary["epochs"]) == (True, 3)
    assert "Lower optimizer.lr" in capsys.readouterr().out
    assert main(["run", *IMAGE, "regularize.early_stopping=null", "out=unguarded"]) == 1
    assert "stopped being finite in epoch 2" in capsys.readouterr().err
    for weights in (*outcome(), *outcome("unguarded")):
        assert all(value.isfinite().all() for value in weights.values())


def test_a_truncated_checkpoint_is_named(capsys):
    run(*IMAGE)
    for name, command in (("last", ["run", "resume=run"]), ("best", ["predict", "run", "photos", "--out", "p.csv"])):
        file = Path(f"run/{name}.ckpt")
        file.write_bytes(file.read_bytes()[:5000])
        assert main(command) == 2
        assert f"'{file}' is cut short" in capsys.readouterr().err


def test_a_finished_run_resumes_to_the_same_files_from_any_folder(unbroken, monkeypatch):
    first = run(*IMAGE)
    monkeypatch.chdir("photos")
    again = run("resume=../run", out="../run")
    assert again == first | {"fit_seconds": again["fit_seconds"]}
    assert_same(outcome("../run"), unbroken)


def test_on_a_resume_earlier_overrides_hold_and_new_settings_win(capsys):
    Path("my.yaml").write_text("extends: image")
    run("my.yaml", *IMAGE[1:])
    Path("my.yaml").write_text("extends: image\noptimizer: {lr: 0.5, schedule: constant}")
    assert run("my.yaml", "resume=run", "trainer.max_epochs=7")["epochs"] == 7
    assert torch.load("run/last.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.5
    for change, message in (
        ("seed=1", "cannot change when a run is resumed"),
        ("model.widths=[4]", "cannot change"),
        ("trainer.max_epochs=2", "already"),
    ):
        before = Path("run/recipe.yaml").read_text()
        assert main(["run", "resume=run", change]) == 2
        assert message in capsys.readouterr().err
        assert Path("run/recipe.yaml").read_text() == before


@pytest.mark.parametrize(("old", "new"), [("max_steps=8", "max_epochs=3"), ("max_epochs=2", "max_steps=12")])
def test_a_resume_names_an_old_limit_that_stands_in_the_way_of_a_new_one(old, new, capsys):
    run("image", "data.path=photos", *SMALL[:3], f"trainer.{old}")
    assert main(["run", "resume=run", f"trainer.{new}"]) == 2
    lifted = f"trainer.{old.partition('=')[0]}=null"
    assert f"Add {lifted}" in capsys.readouterr().err
    assert run("resume=run", f"trainer.{new}", lifted)["epochs"] == 3
