import contextlib
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import lightning_reg as reg
from lightning_reg.cli import main
from tests.commands import SMALL, audio_folder, image_folder, python, run, table_file, text_file

KINDS = {
    "image": (image_folder, "", ["image", *SMALL, "regularize.resized_crop={}", "regularize.dropout.rate=0.2"]),
    "audio": (audio_folder, "", ["audio", "model.width=8", "trainer.max_epochs=4"]),
    "text": (text_file, ".csv", ["text", "trainer.max_epochs=2"]),
    "tabular": (table_file, ".csv", ["tabular", "data.target=kind", "data.drop=y", "trainer.max_epochs=4"]),
    "regression": (table_file, ".csv", ["tabular", "data.target=y", "data.drop=kind", "trainer.max_epochs=4"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Finished runs that have been moved, and whose training data is gone."""
    folder = tmp_path_factory.mktemp("runs")
    with contextlib.chdir(folder):
        for kind, (make, suffix, settings) in KINDS.items():
            Path("gone").mkdir()
            train, test = make(Path("gone", kind + suffix)), make(f"{kind}-test{suffix}")
            run(*settings, f"data.path={train}", f"data.test_path={test}")
            shutil.rmtree("gone")
            Path("run").rename(kind)
    return folder


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def predict(*arguments):
    assert main(["predict", *map(str, arguments), "--out", "p.csv"]) == 0
    return rows_of("p.csv")


def test_a_new_process_gets_exactly_the_summarys_figures(runs):
    calls = [["predict", str(runs / k), str(runs / f"{k}-test{KINDS[k][1]}"), "--out", f"{k}.csv"] for k in KINDS]
    python("-c", f"from lightning_reg.cli import main; assert not any(map(main, {calls}))")
    for kind, (_, suffix, _) in KINDS.items():
        rows, summary = rows_of(f"{kind}.csv"), json.loads((runs / kind / "summary.json").read_text())
        truth = (
            rows_of(runs / f"{kind}-test.csv") if suffix else [{"label": Path(row["file"]).parent.name} for row in rows]
        )
        assert list(rows[0]) == ["row" if suffix else "file", "prediction", "confidence"]
        pairs = list(zip((row["prediction"].lstrip("'") for row in rows), truth, strict=True))
        if kind == "regression":
            assert np.sqrt(np.mean([(float(a) - float(b["y"])) ** 2 for a, b in pairs])) == pytest.approx(
                summary["test_rmse"], abs=1e-4
            )
        else:
            right = [a == b.get("label", b.get("kind")) for a, b in pairs]
            assert np.mean(right) == pytest.approx(summary["test_acc"], abs=1e-7)


def test_probabilities_are_the_calibrated_ones(runs):
    predictor = reg.load(runs / "image")
    answers = predictor.predict(runs / "image-test")
    labels = [predictor.classes.index(Path(file).parent.name) for file in answers.file]
    loss = -np.log(answers.probabilities[np.arange(36), labels]).mean()
    assert loss == pytest.approx(json.loads((runs / "image/summary.json").read_text())["test_loss"], abs=1e-5)
    pictures = [Image.open(file) for file in answers.file[:3]]
    for inputs in (pictures, np.stack(pictures)):
        np.testing.assert_allclose(predictor(inputs).probabilities, answers.probabilities[:3], atol=1e-6)
    mirrored = [picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for picture in pictures]
    np.testing.assert_allclose(
        predictor(pictures, flip=True).probabilities, predictor(mirrored, flip=True).probabilities, atol=1e-5
    )


def test_new_tables_may_reorder_columns_lack_the_target_and_have_gaps_and_new_categories(runs, capsys):
    Path("a.csv").write_text("a,b,colour,kind\n1,2,red,high\n,2,red,low\n-2,0,,low\n")
    Path("b.csv").write_text("Colour;note;B;A\nred;x;2;1,0\nRED;;2;NA\ngreen;y;0;-2\n")
    assert predict(runs / "tabular", "a.csv") == predict(runs / "tabular", "b.csv")
    Path("c.csv").write_text("a,colour\n1,red\n")
    assert main(["predict", str(runs / "tabular"), "c.csv", "--out", "p.csv"]) == 2
    assert "has no column 'b'" in capsys.readouterr().err
    assert len(rows_of("p.csv")) == 3
    assert main(["predict", str(runs / "tabular"), "a.csv", "--out", "a.csv"]) == 2


def test_cells_that_a_spreadsheet_would_run_stay_text(runs):
    Path("texts.txt").write_text("the film was good\nthe film was bad\n")
    assert {row["prediction"] for row in predict(runs / "text", "texts.txt")} <= {"'+1 star", "'=poor"}


def test_monte_carlo_dropout_uses_the_rate_of_training_and_needs_one(runs, capsys):
    rows = predict(runs / "image", runs / "image-test", "--samples", 5)
    assert all(float(row["spread"]) > 0 and 0 < float(row["entropy"]) <= np.log(3) + 1e-6 for row in rows)
    assert rows == predict(runs / "image", runs / "image-test", "--samples", 5)
    assert float(predict(runs / "regression", runs / "regression-test.csv", "--samples", 5)[0]["spread"]) > 0
    assert main(["predict", str(runs / "audio"), str(runs / "audio-test"), "--samples", "5", "--out", "p.csv"]) == 2
    assert "has no dropout" in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_answers_as_the_run_does(runs, kind):
    folder = reg.export(runs / kind, "export", onnx=kind in ("image", "regression"))
    inputs = runs / f"{kind}-test{KINDS[kind][1]}"
    assert predict(folder, inputs) == predict(runs / kind, inputs)
    predictor = reg.load(runs / kind)
    _, x = next(predictor.encoder.batches(inputs, 7))
    with torch.no_grad():
        torch.testing.assert_close(
            torch.export.load(folder / "model.pt2").module()(x), predictor.module.predict_step(x), atol=1e-4, rtol=1e-4
        )
    with pytest.raises(reg.InputError, match="exists and is not empty"):
        reg.export(runs / kind, folder)


def test_exported_weights_load_into_the_bare_timm_model_with_their_constraints():
    entries = [
        f"regularize.{entry}" for entry in ("spectral_norm={}", "stochastic_depth={}", "ghost_batch_norm.size=4")
    ]
    run("image", f"data.path={image_folder('photos')}", *SMALL, "model=null", "model.name=test_resnet", *entries)
    assert main(["export", "run"]) == 0
    net = timm.create_model("test_resnet", num_classes=3)
    net.load_state_dict(load_file("run/export/model.safetensors"))
    assert torch.linalg.matrix_norm(net.fc.weight, 2) <= 1 + 1e-5


def run_language_model(experts, epochs):
    Path("book.txt").write_text("one two three four five\n" * 600)
    run(
        "language-model",
        "data.path=book.txt",
        "data.context=8",
        f"model={{width: 16, depth: 1, num_experts: {experts}}}",
        "optimizer.lr=0.02",
        f"trainer.max_epochs={epochs}",
    )


@pytest.mark.filterwarnings("error:The tensor attribute")
@pytest.mark.parametrize("experts", [0, 3])
def test_a_language_model_predicts_the_next_token_and_exports(experts):
    run_language_model(experts, epochs=8)
    assert reg.load(reg.export("run")).predict(["one two", "one two three four"]).prediction.tolist() == [
        " three",
        " five",
    ]


def test_a_net_that_onnx_cannot_hold_is_refused_with_the_cause(capsys):
    run_language_model(experts=3, epochs=1)
    assert main(["export", "run", "--onnx"]) == 1
    assert "torch cannot export this net: No ONNX function found" in capsys.readouterr().err
    assert not Path("run/export").exists()


def test_newer_formats_are_refused(runs):
    shutil.copytree(runs / "tabular", "run")
    reg.export("run")
    for file in ("run/run.json", "run/export/model.json"):
        Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 3}))
    checkpoint = torch.load("run/best.ckpt")
    checkpoint["lightning_reg"]["format_version"] = 3
    torch.save(checkpoint, "run/best.ckpt")
    for attempt in (lambda: reg.load("run"), lambda: reg.load("run/export"), lambda: reg.run(None, ["resume=run"])):
        with pytest.raises(reg.InputError, match=r"format version 3.*Upgrade"):
            attempt()


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda checkpoint: checkpoint.update(extra=Planted()),
        lambda checkpoint: checkpoint["hyper_parameters"].update(model="planted.Net"),
        lambda checkpoint: checkpoint["lightning_reg"].update(module="planted.Net"),
    ],
)
def test_loading_runs_no_code_that_a_file_names(runs, tamper, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("planted.py").write_text("open('ran', 'w')")
    checkpoint = torch.load(runs / "tabular/best.ckpt")
    tamper(checkpoint)
    torch.save(checkpoint, "tampered.ckpt")
    with pytest.raises(reg.InputError):
        reg.load("tampered.ckpt")
    assert not Path("ran").exists()


def test_the_temperature_is_fitted_on_validation_data_alone():
    table_file("train.csv")
    header, *rows = table_file("test.csv", 80).read_text().splitlines()
    wrong = [row.replace("high", "HIGH").replace("low", "high").replace("HIGH", "low") for row in rows]
    Path("wrong.csv").write_text("\n".join([header, *wrong]))
    settings = [
        "data.path=train.csv",
        "data.target=kind",
        "data.drop=y",
        "model.name=linear",
        "trainer.max_epochs=20",
        "optimizer.lr=0.1",
        "regularize=null",
    ]
    right, misled = (run("tabular", *settings, f"data.test_path={name}.csv", out=name) for name in ("test", "wrong"))
    assert right["test_acc"] > 0.8 > 0.2 > misled["test_acc"]
    stored = [reg.load(name).module.hparams.temperature for name in ("test", "wrong")]
    assert stored == [right["temperature"]] * 2 == [misled["temperature"]] * 2 != [1, 1]
