"""A study is bound to its data, keeps its folder to itself, and leaves no process behind."""

import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.studies import study
from tests.commands import image_folder, table_file
from tests.runs.test_outputs import leftovers, started
from tests.toys import Toy

GRID = {"optimizer.lr": [0.01, 0.1]}


def tune(path="t.csv", over=GRID, **data):
    recipe = {"extends": "tabular", "data": {"path": path, "target": "kind"} | data, "trainer": {"max_epochs": 1}}
    return reg.tune(recipe, over, refine=False, trials=2, jobs=1, out="study")


@pytest.mark.parametrize("over", [GRID, GRID | {"regularize.weight_decay": [0.1, 0.2]}], ids=["grid", "search"])
def test_a_study_goes_on_with_data_that_moved_and_refuses_data_that_changed(over, monkeypatch):
    table_file("t.csv")
    rows = tune(over=over).rows
    Path("t.csv").rename("moved.csv")
    monkeypatch.setattr(study, "run_trial", None)
    assert tune("moved.csv", over).rows == rows
    Path("moved.csv").write_text(Path("moved.csv").read_text().replace("red", "blue", 1))
    for settings in ({}, {"drop": "colour"}):
        with pytest.raises(reg.InputError, match="The data has changed since the trials in 'study'"):
            tune("moved.csv", over, **settings)


def test_a_study_of_your_own_loaders_refuses_other_samples():
    def tune_on(x):
        loader = DataLoader(TensorDataset(x, torch.arange(24) % 3), 12)
        recipe = {"trainer": {"max_epochs": 1}}
        return reg.tune(
            recipe, {"seed": [0]}, refine=False, jobs=1, out="study", module=Toy, data=(loader, loader)
        ).rows

    x = torch.randn(24, Toy().net[0].in_features)
    assert tune_on(x) == tune_on(x.clone())
    with pytest.raises(reg.InputError, match="The data has changed"):
        tune_on(x + 1)


def test_a_best_recipe_that_was_edited_is_kept():
    table_file("t.csv")
    tune(), tune()
    assert not list(Path("study").glob("best-*"))
    Path("study/best.yaml").write_text("extends: tabular  # mine\n")
    assert "You had edited best.yaml" in str(tune())
    assert [file.read_text() for file in Path("study").glob("best-*")] == ["extends: tabular  # mine\n"]


def test_a_study_names_what_was_left_out():
    Path("t.csv").write_text(table_file("t.csv").read_text() + "1,2,red,3,\n")
    assert "1 row(s) without a target" in str(tune())
    assert "1 row(s) without a target" in Path("study/report.html").read_text()


def test_parallel_trials_start_loader_workers():
    data = {"path": str(image_folder("photos")), "image_size": 8, "cache_gb": 0, "num_workers": 1}
    recipe = {"extends": "image", "data": data, "model": {"widths": [4]}, "trainer": {"max_epochs": 1}}
    parallel, alone = (reg.tune(recipe, GRID, refine=False, jobs=jobs).rows for jobs in (2, 1))
    assert [row["val_loss"] for row in parallel] == pytest.approx([row["val_loss"] for row in alone], abs=1e-4)


def test_workers_follow_the_program_into_another_folder(monkeypatch):
    for name in ("first", "second"):
        Path(name).mkdir()
        monkeypatch.chdir(name)
        recipe = {"extends": "tabular", "data": {"path": str(table_file("t.csv")), "target": "kind"}}
        reg.tune(recipe | {"trainer": {"max_epochs": 1}}, GRID, refine=False, jobs=2, out=name)
        assert len(list(Path(name, "trials").iterdir())) == 2


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGTERM, "2"), (signal.SIGKILL, "2"), (signal.SIGTERM, "1")])
def test_a_study_is_locked_and_a_signal_ends_its_workers(number, jobs, capsys):
    table_file("t.csv")
    recipe = ["tabular", "data.path=t.csv", "data.target=kind", "regularize=null", "data.num_workers=1", "out=study"]
    command = ["tune", *recipe, "--over", "trainer.max_epochs=1,100000,100001", "--jobs", jobs]
    with started(*command, until=lambda: list(Path().glob("study/trials/*.json"))) as process:
        assert main(command) == 2
        assert "'study' is in use" in capsys.readouterr().err
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        said = process.stderr.read()  # until every process that shares it has ended
    while alive := [worker for worker in workers if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE]:
        assert time.time() - alive[0].create_time() < 200
        time.sleep(0.1)
    assert len(workers) >= int(jobs) - 1
    if number != signal.SIGKILL:
        assert (process.returncode, leftovers(), "Traceback" in said) == (143, [], False)
        assert "Continue by running the same study with out=study" in said
