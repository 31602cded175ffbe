"""Files of every released format keep opening. Add folders for each new format, and never change an old one."""

import json
import shutil

import pytest
import torch

import lightning_reg as reg
from tests.commands import ROOT, run, table_file
from tests.stored import write

STORED = ROOT / "tests/stored"
RELEASED_FORMATS = [1]
ROWS = [{"a": 1.5, "b": 0, "colour": "red"}, {"a": -0.5, "b": 3, "colour": "blue"}]
every_format = pytest.mark.parametrize("version", RELEASED_FORMATS)
every_kind = pytest.mark.parametrize("kind", write.RUNS)
every_part = pytest.mark.parametrize("part", ["", "best.ckpt", "export"])


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@every_part
def test_a_stored_table_classifier_gives_its_answers(part):
    found = reg.load(STORED / "format-1" / part).predict(ROWS).probabilities[:, 0].tolist()
    assert found == pytest.approx(expected(STORED / "format-1"), abs=1e-5)


def test_a_stored_table_classifier_resumes():
    shutil.copytree(STORED / "format-1", "run")
    table_file("t.csv")
    summary = run("resume=run", "trainer.max_epochs=12")
    assert (summary["epochs"], summary["weights"]) == (12, "SWA")
    assert summary["test_acc"] > 0.85


@every_format
@every_kind
@every_part
def test_stored_models_give_their_answers(version, kind, part):
    folder = STORED / f"format-{version}-{kind}"
    write.RUNS[kind][0]("data")
    assert write.answers(folder / part, kind) == pytest.approx(expected(folder)["answers"], abs=1e-4)


@every_format
@every_kind
def test_stored_runs_resume_as_their_release_did(version, kind):
    folder = STORED / f"format-{version}-{kind}"
    shutil.copytree(folder, "run")
    write.RUNS[kind][0]("data")
    summary = run("resume=run", "trainer.max_epochs=5")
    assert (summary["epochs"], summary["val_loss"]) == (5, pytest.approx(expected(folder)["resumed"], rel=2e-3))


@every_format
def test_a_stored_checkpoint_of_a_users_module_loads_and_resumes(version):
    folder = STORED / f"format-{version}-own-module"
    losses = expected(folder)["val_losses"]
    module = write.PartlyFrozen()
    module.load_state_dict(torch.load(folder / "epoch=1.ckpt")["state_dict"])
    assert write.toys.val_loss(module) == pytest.approx(losses[1], abs=1e-5)
    resumed = write.fit_own_module(seed=1, ckpt_path=folder / "epoch=1.ckpt")
    assert resumed.val_losses == pytest.approx(losses[2:], abs=1e-4)
