"""A run is bound to its data, and a resume skips and repeats nothing."""

import csv
import json
import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.functional.schedules import warmup_cosine
from tests.commands import ROOT, SMALL, audio_folder, image_folder, run, table_file, text_file
from tests.runs.saboteur import Witness
from tests.stored import write

TABLE = ("tabular", "data.path=t.csv", "data.target=kind", "data.drop=y", "model.widths=[8]", "trainer.max_epochs=2")


def rewrite(path, change):
    with Path(path).open(newline="") as file:
        rows = list(csv.reader(file))
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(change(rows))


def contents(folder="run"):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def assert_refused(capsys, message, *overrides):
    before = contents()
    assert main(["run", "resume=run", "trainer.max_epochs=9", *overrides]) == 2
    assert message in capsys.readouterr().err
    assert contents() == before


def test_columns_that_changed_places_are_the_same_data():
    table_file("t.csv")
    run(*TABLE)
    shutil.copytree("run", "twin")
    expected = run("resume=twin", "trainer.max_epochs=4", out="twin")
    rewrite("t.csv", lambda rows: [row[::-1] for row in rows])
    assert run("resume=run", "trainer.max_epochs=4")["test_loss"] == expected["test_loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: [*rows, ["1", "2", "red", "3", "low"]], "had 153 samples, and would have 154"),
        (lambda rows: [rows[0], *rows[:0:-1]], "changed since the checkpoint"),
        (lambda rows: [*rows[:-1], ["7", *rows[-1][1:]]], "would have other samples"),
        (lambda rows: [rows[0], *([row[1], row[0], *row[2:]] for row in rows[1:])], "would have other samples"),
        (lambda rows: [*rows[:-1], [*rows[-1][:2], "green", *rows[-1][3:]]], "would have other samples"),
        (lambda rows: [row[1:] for row in rows], "no column 'a'"),
    ],
)
def test_a_changed_table_is_refused(change, message, capsys):
    table_file("t.csv")
    run(*TABLE)
    rewrite("t.csv", change)
    assert_refused(capsys, message)


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])


@pytest.mark.parametrize(
    ("make", "recipe", "change"),
    [
        (image_folder, ["image", *SMALL], lambda data: swap(*sorted(data.glob("*/000.png"))[:2])),
        (audio_folder, ["audio", "model.width=2"], lambda data: swap(*sorted(data.glob("*/a_0.wav"))[:2])),
        (
            text_file,
            ["text", "model.width=4"],
            lambda data: data.write_text(data.read_text().replace("plot", "pot", 1)),
        ),
        (write.book, write.RUNS["corpus"][1].split(), lambda data: data.write_text(data.read_text()[::-1])),
    ],
)
def test_data_of_every_kind_may_move_but_not_change(make, recipe, change, capsys):
    run(*recipe, f"data.path={make('data')}", "trainer.max_epochs=1")
    Path("data").rename("moved")
    assert run("resume=run", "data.path=moved", "trainer.max_epochs=2")["epochs"] == 2
    change(Path("moved"))
    assert_refused(capsys, "changed since the checkpoint")


def test_a_project_that_moves_as_a_whole_resumes(monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    table_file("t.csv")
    run(*TABLE)
    monkeypatch.chdir("..")
    Path("project").rename("elsewhere")
    assert run("resume=elsewhere/run", "trainer.max_epochs=3", out="elsewhere/run")["epochs"] == 3


def test_settings_that_read_the_data_otherwise_are_refused(capsys):
    table_file("t.csv")
    run(*TABLE)
    for setting in ("data.drop=a", "data.categorical=b", "data.labels={high: low, low: high}"):
        assert_refused(capsys, "cannot change when a run is resumed", setting)
    assert_refused(capsys, "training split had 153 samples", f"data.test_path={table_file('test.csv', 30)}")


def test_the_image_size_may_change_and_the_statistics_stay():
    run("image", f"data.path={image_folder('photos')}", *SMALL)
    before = reg.load("run").encoder
    run("resume=run", "data.image_size=8", "trainer.max_epochs=4")
    assert (reg.load("run").encoder.size, reg.load("run").encoder.mean) == ([8, 8], before.mean)


def test_a_run_of_format_1_refuses_changed_data(capsys):
    shutil.copytree(ROOT / "tests/stored/format-1", "run")
    table_file("t.csv", 205)
    assert_refused(capsys, "The data has changed")


def test_a_run_of_format_1_keeps_its_splits_through_later_resumes():
    shutil.copytree(ROOT / "tests/stored/format-1-scans", "run")
    write.scans_with_copies("data")
    for epochs in (4, 5):
        run("resume=run", f"trainer.max_epochs={epochs}")
    data = reg.ImageDataModule("data", seed=0)
    data.continue_from(torch.load("run/last.ckpt")["ImageDataModule"])
    assert (data.index.groups, data.encoder.ranges) == (None, None)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path.unlink, "last.ckpt' is missing"),
        (lambda last: shutil.copy("run/best.ckpt", last), "holds only weights"),
        (lambda last: flip_a_weight(last), "last.ckpt' is damaged"),
    ],
)
def test_without_a_sound_last_checkpoint_nothing_is_touched(harm, message, capsys):
    table_file("t.csv")
    run(*TABLE)
    harm(Path("run/last.ckpt"))
    assert_refused(capsys, message)


def test_a_run_that_never_saved_its_last_checkpoint_starts_again(monkeypatch):
    table_file("t.csv")
    monkeypatch.setenv("FAULT", "SIGINT@3")
    fault = ["regularize.fault.class_path=tests.runs.saboteur.Saboteur", "data.batch_size=16"]
    assert main(["run", *TABLE, *fault, "trainer.val_check_interval=2", "out=run"]) == 130
    assert (Path("run/best.ckpt").exists(), Path("run/last.ckpt").exists()) == (True, False)
    monkeypatch.delenv("FAULT")
    assert run("resume=run")["epochs"] == 2


def flip_a_weight(file):
    weight = reg.load("run").module.model.layers[0].weight.detach().numpy().tobytes()
    content = bytearray(file.read_bytes())
    content[content.index(weight) + 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("name", ["best.ckpt", "export/model.safetensors"])
def test_a_flipped_bit_in_the_delivered_weights_is_found(name):
    table_file("t.csv")
    run(*TABLE)
    reg.export("run")
    flip_a_weight(Path("run", name))
    with pytest.raises(reg.InputError, match="is damaged"):
        reg.load(Path("run", name).parent)


def test_in_your_own_trainer_a_resume_on_other_data_is_refused():
    def fit(epochs, **options):
        data = reg.TabularDataModule("t.csv", "kind", drop="y")
        trainer = L.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(reg.LitClassifier("table_net", 2, model_args=data.model_args), data, **options)
        return trainer

    table_file("t.csv")
    fit(1).save_checkpoint("one.ckpt")
    assert fit(2, ckpt_path="one.ckpt").current_epoch == 2
    rewrite("t.csv", lambda rows: [row[::-1] for row in rows])
    with pytest.raises(reg.InputError, match="The columns or the tokens are not those"):
        fit(2, ckpt_path="one.ckpt")
    rewrite("t.csv", lambda rows: rows[:-9])
    with pytest.raises(reg.InputError, match="changed since the checkpoint"):
        fit(2, ckpt_path="one.ckpt")


def test_the_training_loss_of_an_epoch_survives_a_stop_after_its_last_batch():
    class Losses(L.Callback):
        def on_validation_end(self, trainer, module):
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")

        def on_train_epoch_end(self, trainer, module):
            seen.append(float(trainer.callback_metrics["train_loss"]))

    seen = []
    for checkpoint in (None, "1.ckpt"):
        data = reg.TabularDataModule(table_file("t.csv"), "kind")
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(max_epochs=3, callbacks=[reg.ExactResume(), Losses()], **quiet)
        trainer.fit(reg.LitClassifier("table_net", 2, model_args=data.model_args), data, ckpt_path=checkpoint)
    assert seen[3:] == seen[1:3]


def test_in_your_own_trainer_a_damaged_checkpoint_is_refused():
    table_file("t.csv")
    run(*TABLE)
    flip_a_weight(Path("run/best.ckpt"))
    trainer = L.Trainer(callbacks=[reg.ExactResume()], logger=False, enable_progress_bar=False)
    data = reg.TabularDataModule("t.csv", "kind", drop="y")
    module = reg.LitClassifier("table_net", 2, model_args=data.model_args | {"widths": [8]})
    with pytest.raises(reg.InputError, match="is damaged"):
        trainer.fit(module, data, ckpt_path="run/best.ckpt")


def numbered_rows(kind):
    """Each sample's target is its number."""
    rows = (f"{'word ' * (n % 9 + 1)}{n},{n % 13},{n}" for n in range(300))
    Path("t.csv").write_text("\n".join(["text,x,y", *rows]))
    own = ["text", "data.task=regression", "model.width=4"] if kind == "text" else ["tabular", "data.drop=text"]
    watched = ["regularize=null", "regularize.witness.class_path=tests.runs.saboteur.Witness"]
    Witness.steps.clear()
    return [*own, "data.path=t.csv", "data.target=y", *watched, "trainer.max_epochs=3"]


@pytest.mark.parametrize("kind", ["tabular", "text"])
@pytest.mark.parametrize(
    "stretches",
    [
        [(16, 18), (50, None)],
        [(50, 7), (8, None)],
        [(8, 1), (200, None)],
        [(16, 3), (32, 5), (10, 9), (16, None)],
        [(16, 15), (64, None)],
    ],
)
def test_other_batch_sizes_skip_and_repeat_nothing(kind, stretches):
    recipe = numbered_rows(kind)
    for place, (size, stop) in enumerate(stretches):
        summary = run(
            *["resume=run"] if place else recipe, f"data.batch_size={size}", f"trainer.max_steps={stop or 'null'}"
        )
    epochs = [sorted(y for step in Witness.steps if step["epoch"] == epoch for y in step["y"]) for epoch in range(3)]
    assert epochs == [sorted(set(epochs[0]))] * 3
    assert len(epochs[0]) == summary["train_samples"]


def test_the_learning_rate_goes_on_from_the_same_share_of_the_samples():
    run(*numbered_rows("tabular"), "data.batch_size=8", "trainer.max_epochs=1")
    Witness.steps.clear()
    run("resume=run", "data.batch_size=46", "trainer.max_epochs=3")
    expected = [2e-3 * warmup_cosine(step, 15, 0.05) for step in range(5, 15)]
    np.testing.assert_allclose([step["lr"] for step in Witness.steps], expected)


def test_format_1_keeps_its_batch_size_inside_an_epoch(capsys):
    run(*numbered_rows("tabular"), "data.batch_size=8", "trainer.max_steps=3")
    checkpoint = torch.load("run/last.ckpt")
    checkpoint["lightning_reg"]["format_version"] = 1
    torch.save(checkpoint, "run/last.ckpt")
    assert_refused(capsys, "stopped inside an epoch", "data.batch_size=16", "trainer.max_steps=null")
    assert json.loads(Path("run/summary.json").read_text())["epochs"] == 1
