import csv
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.core.folder import claim_folder
from lightning_reg.recipe import entries
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import bundled_recipes, load_recipe
from tests import toys
from tests.commands import SMALL, image_folder, on_small_data, python, run, table_file, text_file, with_entry

IMAGE = ("image", "data.path=photos", *SMALL)


@pytest.fixture(autouse=True)
def _photos():
    image_folder("photos")


def test_digits_runs_offline_and_its_files_agree(capsys, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    summary = run("digits")
    assert {"recipe.yaml", "metrics.csv", "best.ckpt", "last.ckpt", "report.html"} < {
        p.name for p in Path("run").iterdir()
    }
    assert {"test_loss", "test_ece", "best_epoch", "fit_seconds", "seed"} < summary.keys()
    assert summary["test_acc"] >= 0.98
    assert f"EMA weights from epoch {summary['best_epoch']} were chosen" in capsys.readouterr().out

    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    best = min(rows, key=lambda row: float(row[summary["chosen_by"]]))
    assert int(best["epoch"]) == summary["best_epoch"]
    assert torch.load("run/last.ckpt", weights_only=True)["epoch"] == int(rows[-1]["epoch"]) == summary["epochs"] - 1
    module, data = reg.LitClassifier.load_from_checkpoint("run/best.ckpt"), build(load_recipe("run/recipe.yaml")).data
    assert toys.trainer().validate(module, data, verbose=False)[0]["val_loss"] == pytest.approx(
        float(best["val_loss"]), abs=1e-6
    )
    tested = toys.trainer().test(module, data, verbose=False)[0]
    assert tested == pytest.approx({name: summary[name] for name in tested}, abs=1e-5)


def test_help_and_ls_import_nothing_heavy():
    script = "import sys; from lightning_reg.cli import main; main(['ls']); print(*sys.modules)"
    words = python("-c", script).stdout.split()
    assert {"digits", "image", "textbook", "cifar10-4k", "cifar10", "fashion-mnist"} < set(words)
    assert not {"torch", "numpy", "pydantic"} & set(words)
    assert "predict" in python("-m", "lightning_reg", "--help").stdout


def test_cp_gives_a_complete_recipe_and_overwrites_nothing():
    assert main(["cp", "digits"]) == main(["cp", "cifar10", "my.yaml", "seed=4"]) == 0
    assert load_recipe("digits.yaml").settings == load_recipe("digits").settings
    assert yaml.safe_load(Path("my.yaml").read_text()) == load_recipe("cifar10", ["seed=4"]).settings
    assert "lightning-reg run my.yaml" in Path("my.yaml").read_text()
    assert main(["cp", "image", "my.yaml"]) == 2


@pytest.mark.parametrize("name", sorted(bundled_recipes().keys() - {"digits"}))
def test_every_bundled_recipe_runs(name):
    assert run(name, *on_small_data(name)[1], "trainer.max_epochs=1")["test_loss"] > 0


def test_an_images_size_is_not_taken_for_a_ghost_batchs():
    parts = build(load_recipe("digits", ["regularize.ghost_batch_norm={}"]))
    assert [callback.size for callback in parts.callbacks if isinstance(callback, reg.GhostBatchNorm)] == [32]


@pytest.mark.parametrize("entry", sorted(entries.entry_names("image") - {"early_stopping"}))
def test_each_entry_changes_the_unregularised_baseline(entry):
    def weights(*added):
        parts = build(load_recipe(IMAGE[0], [*IMAGE[1:], "regularize=null", "monitor=false", *added]))
        assert added or (parts.data.transform, len(parts.callbacks), parts.module.hparams.label_smoothing) == ([], 1, 0)
        toys.trainer(parts.callbacks, max_epochs=2).fit(parts.module, parts.data)
        return parts.module

    assert toys.differ(weights(with_entry(entry)), weights())


def test_a_users_own_net_callback_and_transforms_enter_by_import_path(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine_for_recipes.py").write_text("""
from pathlib import Path
import lightning as L
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes, hidden):
        super().__init__(nn.Flatten(), nn.Linear(768, hidden), nn.Linear(hidden, num_classes))

class Note(L.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, module):
        Path(self.name).touch()
""")
    own = [
        "regularize.note={class_path: mine_for_recipes.Note, name: noted}",
        "regularize.grey.class_path=torchvision.transforms.v2.RandomGrayscale",
    ]
    run(*IMAGE, "model=null", "model={name: mine_for_recipes.Net, hidden: 5}", *own)
    assert Path("noted").exists()
    with pytest.raises(reg.InputError, match="--model IMPORT"):
        reg.load("run")
    assert len(reg.load("run", model="mine_for_recipes.Net").predict("photos/red")) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "digist"], "no recipe named 'digist'. Did you mean 'digits'"),
        (["rnu", "digits"], "Did you mean 'run'"),
        (["run", "typo.yaml"], r"^regularize\.ema\.decya: unknown setting\. Did you mean 'decay'\? \(typo\.yaml\)$"),
        (["run", "image"], r"^data\.path: is needed"),
        (["run", "resume=photos"], "not the folder of a run"),
        *(
            (["run", *IMAGE, override], message)
            for override, message in {
                "regularise.ema=null": "^regularise: unknown setting. Did you mean 'regularize'",
                "regularize.mixx=null": "Did you mean 'mix'",
                "regularize.spec_augment={}": "It is for recipes on audio data",
                "regularize.ema.decay=1.5": r"^regularize.ema.decay: should be less than 1, got 1.5. \(command line\)",
                "regularize.ema=0.99": "^regularize.ema: should be a mapping",
                "regularize.weight_decay=-1": "^regularize.weight_decay: should be greater",
                "regularize.label_smoothing.epsilon=2": "^regularize.label_smoothing.epsilon: should be less",
                "regularize.max_norm={}": "^regularize.max_norm.radius: is needed",
                "regularize.crop.size=99": "99",
                "regularize.stochastic_depth={}": "found no residual block.*Of our nets, small_resnet",
                "regularize.early_stopping.monitor=val_los": "^regularize.early_stopping.monitor: .*Did you mean "
                "'val_loss'",
                "regularize.albumentations.transform={__class_fullname__: Blur, limit: 3}": "Blur has no argument "
                "'limit'",
                "optimizer.lr=fast": "^optimizer.lr: should be a valid number, got 'fast'",
                "optimizer.name=adam": "^optimizer.name: should be 'adamw', 'sgd' or 'muon'",
                "model.name=resnet81": "^model.name: unknown model 'resnet81'. Did you mean",
                "model.widht=3": "^model.widht: unknown setting. Did you mean 'widths'",
                "model.widths=3": r"^model.widths: should be a list in \[brackets\]",
                "model.widths=[]": "^model.widths: has too few values",
                "model.lr=0.1": "^model.lr: unknown setting",
                "model={name: torchvision.models.resnet18, widths: null}": "^model.num_classes: there are 3 classes",
                "trainer.val_check_interval=100": "val_check_interval",
                "trainer.logger=false": "cannot be set in a recipe",
                "data.test_path=photos": "is the training data",
                "regularize.early_stopping={monitor: val_acc, mode: min}": "worst val_acc",
                "data.path=photo": "^data.path: 'photo' does not exist. Did you mean 'photos'",
                "data.batchsize=3": "Did you mean 'batch_size'",
                "data.batch_size=0": "^data.batch_size: should be greater",
                "trainer.max_epoch=3": "Did you mean 'max_epochs'",
                "trainer.max_epochs=many": "^trainer.max_epochs: should be",
                "trainer.accelerator=quantum": "^trainer: .*quantum",
                "wandb.projet=demo": "Did you mean 'project'",
                "seed=-1": "^seed: should be greater",
                "seed": "is not an override",
                "out=photos": "exists and is not empty",
            }.items()
        ),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_nothing_behind(arguments, message, capsys):
    Path("typo.yaml").write_text("extends: image\ndata: {path: photos}\nregularize: {ema: {decya: 0.9}}")
    assert main(arguments) == 2
    printed = capsys.readouterr().err.strip()
    assert re.search(message, printed), printed
    assert len(printed.splitlines()) == 1
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("override", "message"),
    [("regularize.label_smoothing={}", "cannot act on a target that is a number"), ("model.dropout=0.5", "overridden")],
)
def test_a_setting_that_would_do_nothing_is_refused(override, message):
    with pytest.raises(reg.InputError, match=message):
        reg.run("tabular", [f"data.path={table_file('t.csv')}", "data.target=y", override])


def test_runs_that_start_in_the_same_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda form: "now")
    assert [claim_folder(None, "digits").name for _ in range(3)] == ["digits-now", "digits-now-2", "digits-now-3"]


def test_short_runs_get_enough_steps_and_no_more_validations():
    summary = run(
        "tabular", f"data.path={table_file('t.csv')}", "data.target=kind", "length={epochs: 5, min_steps: 100}"
    )
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert (summary["epochs"], rows[-1]["step"], sum(bool(row["val_loss"]) for row in rows)) == (50, "100", 5)


def test_a_linear_model_gives_named_coefficients(capsys):
    settings = [
        "data.target=y",
        "data.drop=kind",
        "model.name=linear",
        "regularize=null",
        "regularize.penalty.l1=0.02",
        "optimizer.lr=0.03",
    ]
    summary = run("tabular", f"data.path={table_file('t.csv')}", *settings)
    found = summary["coefficients"]
    assert (found["a"], found["colour = red"] - found["colour = blue"]) == pytest.approx((3, 1.8), abs=0.2)
    assert found["b"] == 0
    assert summary["test_rmse"] < 0.5
    assert "The task is regression" in capsys.readouterr().out


def test_the_report_stands_alone_and_keeps_users_text_as_text():
    hostile = "<img src=x onerror=f()> $a^{$"
    run("image", f"data.path={image_folder('odd', (hostile, '猫'))}", *SMALL)
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<img" not in page
    assert all(text in page for text in ("&lt;img src=x", "猫", "chosen epoch", "Reliability", "data:image/png"))
    assert not re.search(r'(src|href)="(?!#|data:)', page)


def test_the_page_and_the_summary_tell_of_calibration():
    summary = run(*IMAGE, "trainer.max_epochs=8")
    plain = run(*IMAGE, "trainer.max_epochs=8", "calibrate=false", out="plain")
    assert (summary["test_loss_uncalibrated"], summary["test_acc"]) == (plain["test_loss"], plain["test_acc"])
    assert summary["test_loss"] != plain["test_loss"]
    assert "temperature" not in json.dumps(plain)


@pytest.mark.hub
def test_a_hugging_face_encoder_is_fine_tuned_and_loads_without_the_network(monkeypatch):
    model = [
        "model={name: 'hf:sentence-transformers/all-MiniLM-L6-v2', pretrained: true}",
        "optimizer.lr=2e-4",
        "regularize.dropout.rate=0.1",
    ]
    summary = run("text", f"data.path={text_file('t.csv')}", "data.batch_size=8", *model, "trainer.max_epochs=3")
    assert summary["test_acc"] > 0.9
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    assert reg.load("run").predict(["a good film", "a bad film"]).prediction.tolist() == ["+1 star", "=poor"]
