import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from torch.utils.data import TensorDataset

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.data.tabular import parsing
from lightning_reg.recipe.recipe import load_recipe
from lightning_reg.studies import study
from lightning_reg.studies.ablate import paired_effect
from tests import toys
from tests.commands import run, table_file
from tests.runs.test_tracking import recorded


def linear(*overrides):
    settings = [
        "data.target=y",
        "data.drop=kind",
        "model.name=linear",
        "regularize=null",
        "optimizer.lr=0.1",
        "length={epochs: 2, min_steps: 40}",
    ]
    return load_recipe("tabular", [f"data.path={table_file('t.csv')}", *settings, *overrides])


@pytest.fixture
def trained(monkeypatch):
    """The names of the trials that are really run in this process."""
    names, run_trial = [], study.run_trial
    monkeypatch.setattr(
        study,
        "run_trial",
        lambda experiment, trial, *more: names.append(trial.name) or run_trial(experiment, trial, *more),
    )
    return names


def test_the_interval_is_students():
    a, b = [0.81, 0.86, 0.83, 0.9], [0.8, 0.82, 0.84, 0.85]
    effect, margin = paired_effect(a, b)
    assert (effect - margin, effect + margin) == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))


def test_ablate_finds_what_hurts_and_what_does_nothing_reads_the_data_once_and_continues(trained, monkeypatch):
    reads, read = [], parsing.read_table
    monkeypatch.setattr(parsing, "read_table", lambda *arguments: reads.append(1) or read(*arguments))
    recipe = linear("regularize.penalty.l2=1", "regularize.max_norm.radius=1000", "wandb.project=demo")
    result = reg.ablate(recipe, 2, out="study", jobs=1)
    assert (len(trained), len(reads)) == (8, 1)
    result = reg.ablate(recipe.overridden(["wandb=null"]), 4, out="study", jobs=1)
    assert len(trained) == 16
    assert {row.get("effect of"): row.get("verdict") for row in result.rows} == {
        "all": "hurts",
        None: None,
        "penalty": "hurts",
        "max_norm": "within noise",
    }
    assert len(Path("study/results.csv").read_text().splitlines()) == 17
    assert "within noise" in Path("study/report.html").read_text()
    runs = [found["run"] for found in recorded("study")]
    assert (len({each.run_id for each in runs}), {each.run_group for each in runs}) == (8, {"study"})


@pytest.mark.parametrize(("alone", "word"), [((), "with"), (["--alone"], "only")])
def test_ablate_tries_regularisers_that_the_recipe_lacks(alone, word, capsys):
    Path("r.yaml").write_text(linear("regularize.max_norm.radius=1000").as_yaml())
    added = ["--add", "ema", "--add", "penalty.l2=1", "--add", "regularize.penalty.l1=0.01"]
    assert main(["ablate", "r.yaml", *added, *alone, "--jobs", "1", "out=study"]) == 0
    lines = {" ".join(line.split()[:2]): line for line in capsys.readouterr().out.splitlines()}
    assert lines[f"{word} penalty"].endswith("hurts")
    assert f"{word} ema" in lines
    rows = list(csv.DictReader(Path("study/results.csv").read_text().splitlines()))
    by_hand = run("r.yaml", "regularize.penalty={l1: 0.01, l2: 1}", "seed=0")
    assert next(float(r["val_rmse"]) for r in rows if r["variant"] == f"{word} penalty") == by_hand["val_rmse"]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        ("ema.decay=0.9", "has ema already"),
        ("swaa", "Did you mean 'swa'"),
        ("dropout", r"dropout.rate: is needed\.$"),
        ("sam=null", "adds nothing"),
        (["sam.rho=0.1", "sam.rho=0.2"], "sam is given two values"),
    ],
)
def test_a_wrong_addition_is_refused_before_anything_is_written(add, message):
    with pytest.raises(reg.InputError, match=message):
        reg.ablate(linear("regularize.ema={}"), add=add, out="study")
    assert not Path("study").exists()


def test_a_study_says_when_it_measured_eased_noise_and_when_all_values_tie():
    recipe = linear("regularize.noise={}", "short_runs.noise=1000000")
    notes = " ".join(reg.tune(recipe, "regularize.noise.std=0.2,0.9", refine=False, jobs=1).notes)
    assert "part of their strength: noise" in notes
    assert "scored the same" in notes
    assert "edge" not in notes


def test_a_test_metric_is_refused_without_the_test_split():
    with pytest.raises(reg.InputError, match="needs --test"):
        reg.ablate(linear("regularize.ema={}"), metric="test_rmse")


def test_the_command_runs_trials_side_by_side_with_the_same_results(capsys):
    Path("r.yaml").write_text(linear("regularize.penalty.l2=1", "regularize.ema={}").as_yaml())
    for jobs in "12":
        assert main(["ablate", "r.yaml", "--seeds", "2", "--alone", f"out={jobs}", "--jobs", jobs]) == 0
    first, second = (
        [row["val_rmse"] for row in csv.DictReader(Path(jobs, "results.csv").read_text().splitlines())] for jobs in "12"
    )
    assert first == second
    assert "only penalty" in capsys.readouterr().out


def test_tuning_ridge_picks_what_scikit_learn_picks_on_the_same_folds():
    x, y = load_diabetes(return_X_y=True)
    data = reg.TabularDataModule(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=512, per_class=120)
    grid, errors = [0.01, 0.1, 1.0, 10.0], []
    for strength in grid:
        for fold in range(3):
            splits = data.with_splits(fold=(fold, 3)).splits
            train, val = splits["train"], splits["val"]
            standard = (x - x[train].mean(0)) / x[train].std(0)
            predicted = Ridge(strength * len(train)).fit(standard[train], y[train]).predict(standard[val])
            errors.append(np.sqrt(np.mean((predicted - y[val]) ** 2)))
    expected = np.reshape(errors, (4, 3)).mean(1)

    def module():
        return reg.LitRegressor("linear", model_args=data.model_args, lr=0.2, weight_decay=0)

    recipe = {"trainer": {"max_epochs": 150, "check_val_every_n_epoch": 150}}
    result = reg.tune(
        recipe, {"regularize.penalty.l2": grid}, 3, metric="val_rmse", refine=False, module=module, data=data, jobs=1
    )
    assert [row["val_rmse"] for row in result.rows] == pytest.approx(expected, rel=2e-3)
    assert result.best == {"regularize.penalty.l2": grid[expected.argmin()]}


def test_tune_refines_never_reads_the_test_split_and_writes_a_recipe_that_runs():
    Path("test.csv").write_text("this would not parse")
    result = reg.tune(
        linear("data.test_path=test.csv", "optimizer.name=sgd"), "optimizer.lr=0.001,0.1,1000", out="study", jobs=1
    )
    assert [row["optimizer.lr"] for row in result.rows if row["note"] == "diverged"][-1] == 1000
    assert "Left out: optimizer.lr=1000 diverged" in result.notes
    assert len(result.rows) == 7
    table_file("test.csv")
    assert load_recipe("study/best.yaml").get("optimizer.lr") == result.best["optimizer.lr"]
    assert run("study/best.yaml")["test_rmse"] < 0.5


def test_a_best_value_at_an_edge_extends_our_grid_and_warns_of_the_users():
    ours = reg.tune(linear("optimizer.name=sgd", "length.min_steps=1", "optimizer.momentum=0"), "optimizer.lr", jobs=1)
    assert ours.best["optimizer.lr"] > 0.1
    theirs = reg.tune(linear(), "regularize.penalty.l2=1,10", refine=False, jobs=1)
    assert "at the edge" in theirs.notes[1]


def test_several_keys_go_through_optuna_which_prunes_and_continues(trained):
    search = {
        "recipe": linear("length.epochs=5"),
        "over": ["regularize.penalty.l2", "optimizer.lr"],
        "out": "study",
        "jobs": 1,
    }
    reg.tune(**search, trials=4)
    result = reg.tune(**search, trials=14)
    assert len(result.rows) == len(trained) == 14
    assert any(row["note"] == "pruned" for row in result.rows)
    assert result.best["optimizer.lr"] > 0.01 < 0.1 > result.best["regularize.penalty.l2"]


def test_bias_and_variance_over_a_polynomials_degree():
    rng = np.random.default_rng(0)
    for name, count in (("train.csv", 40), ("val.csv", 1000)):
        x = rng.uniform(-1, 1, count)
        np.savetxt(name, np.c_[x, 2 * x**2 - x + rng.normal(0, 0.5, count)], "%.5f", ",", header="x,y", comments="")
    recipe = linear(
        "data={path: train.csv, val_path: val.csv, drop: null, test_fraction: 0, batch_size: 1000}",
        "length.min_steps=60",
    )
    rows = reg.bias_variance(recipe, "model.degree=1,2,8", 6, noise=0.25, jobs=1).rows
    assert all(row["bias²"] + row["variance"] + 0.25 == pytest.approx(row["error"]) for row in rows)
    assert rows[0]["error"] > rows[1]["error"] < rows[2]["error"]
    assert rows[0]["bias²"] == pytest.approx(16 / 45, abs=0.15)  # the curvature, and this one sample's luck
    assert rows[2]["variance"] > 2 * rows[1]["variance"]


def test_studies_take_a_users_own_module_and_loaders():
    own = {"module": toys.Toy, "data": toys.loaders(), "jobs": 1}
    recipe = {
        "regularize": {"ema": {}, "label_smoothing": {"num_classes": 3}},
        "trainer": {"max_epochs": 3, "accelerator": "cpu"},
    }
    assert [row["variant"] for row in reg.ablate(recipe, 2, **own).rows] == [
        "full",
        "none",
        "without ema",
        "without label_smoothing",
    ]
    assert reg.tune(recipe, "model.lr=1e-6,0.03", 2, refine=False, **own).best == {"model.lr": 0.03}
    little, much = reg.bias_variance(recipe, "model.lr=0.01,0.3", 4, **own).rows
    assert 0 < little["error"] < 2
    assert much["variance"] > little["variance"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "digits", "--over", "regularize.ema.decya"], "Did you mean 'decay'"),
        (["tune", "digits", "--over", "regularize.ema"], "is not a number"),
        (["tune", "digits", "--over", "optimizer.lr", "--metric", "test_acc"], "chosen on validation data"),
        (["ablate", "digits", "--seeds", "1"], "at least 2"),
        (["ablate", "digits", "regularize=null"], "no regulariser to ablate"),
    ],
)
def test_mistakes_are_found_before_any_trial(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
