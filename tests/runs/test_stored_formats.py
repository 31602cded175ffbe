"""Files of every released format keep opening. Add a folder for each new format, and never change an old one."""

import json
import shutil

import pytest

import lightning_reg as reg
from lightning_reg.formats import FORMAT_VERSION
from tests.commands import ROOT, run, table_file

ROWS = [{"a": 1.5, "b": 0, "colour": "red"}, {"a": -0.5, "b": 3, "colour": "blue"}]
every_format = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@every_format
@pytest.mark.parametrize("part", ["", "best.ckpt", "export"])
def test_stored_models_give_their_answers(version, part):
    folder = ROOT / f"tests/stored/format-{version}"
    expected = json.loads((folder / "expected.json").read_text())
    assert reg.load(folder / part).predict(ROWS).probabilities[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


@every_format
def test_stored_runs_resume(version):
    shutil.copytree(ROOT / f"tests/stored/format-{version}", "run")
    table_file("t.csv")
    summary = run("resume=run", "trainer.max_epochs=12")
    assert (summary["epochs"], summary["weights"]) == (12, "SWA")
    assert summary["test_acc"] > 0.85
