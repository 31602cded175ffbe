"""Against the real W&B client, offline, by reading its files back."""

import json
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from lightning_reg import cli
from lightning_reg.recipe.recipe import load_recipe, parse_override
from tests.commands import SMALL, image_folder, python, run

IMAGE = ("image", "data.path=photos", *SMALL, "wandb.project=demo")
_BLOCK = 32768


@pytest.fixture(autouse=True)
def _photos():
    image_folder("photos")


def records(folder):
    """Read a run's log, which is in LevelDB's format: 7-byte headers, and records cut at the ends of blocks."""
    data, at, pending = next(Path(folder).glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % _BLOCK if -at % _BLOCK < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def read_back(folder):
    found = {"config": {}, "summary": {}, "history": [], "artifacts": []}
    for record in records(folder):
        kind = record.WhichOneof("record_type")
        if kind in ("config", "summary", "history"):
            items = record.history.item if kind == "history" else getattr(record, kind).update
            values = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            found[kind].append(values) if kind == "history" else found[kind].update(values)
        elif kind == "run":
            found["run"] = record.run
        elif kind == "artifact":
            found["artifacts"] += [entry.path for entry in record.artifact.manifest.contents]
    return found


def recorded(out="run"):
    return [read_back(folder) for folder in sorted(Path(out, "wandb").glob("offline-run-*"))]


def test_a_run_records_its_recipe_metrics_pictures_checkpoint_and_delivered_figures():
    summary = run(*IMAGE, "regularize.early_stopping={monitor: val_loss, mode: max}")
    (found,) = recorded()
    assert found["run"].project == "demo"
    assert load_recipe("run/recipe.yaml").settings.items() <= found["config"].items()
    losses = [row["val_loss"] for row in found["history"] if "val_loss" in row]
    assert len(losses) == 3
    assert found["summary"]["val_loss"] == pytest.approx(max(losses)) != losses[-1]
    assert found["summary"]["test_acc"] == summary["test_acc"]
    assert found["artifacts"] == ["best.ckpt"] * 2  # by its full path, and from inside the folder
    pictures = {path.name.split("_")[0] for path in Path("run/wandb").glob("offline-*/files/media/images/*.png")}
    assert pictures == {"augmented", "curves", "confusion", "reliability", "strengths"}


def test_without_a_key_it_records_offline_and_says_how_to_sync():
    done = python(
        "-m",
        "lightning_reg",
        "run",
        *IMAGE,
        "out=run",
        WANDB_MODE="online",
        HOME=str(Path.cwd()),
        NETRC="none",
        WANDB_API_KEY="",
        WANDB_BASE_URL="http://127.0.0.1:9",
    )
    assert "no W&B key" in done.stderr
    assert Path(done.stdout.partition("wandb sync ")[2].strip()).is_dir()


def test_a_resumed_run_is_the_same_run_and_another_is_not(monkeypatch):
    secret = "0123456789abcdef" * 2 + "01234567"
    monkeypatch.setenv("WANDB_API_KEY", secret)
    run(*IMAGE)
    run("resume=run", "trainer.max_epochs=4")
    run("run/recipe.yaml", out="other")
    assert len({found["run"].run_id for found in recorded()}) == 1
    assert recorded("other")[0]["run"].run_id != recorded()[0]["run"].run_id
    assert not any(secret.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_trouble_in_wandb_never_ends_training(monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise ConnectionResetError("the service is gone")

    monkeypatch.setattr("wandb.Run.log", fail)
    assert run(*IMAGE)["epochs"] == 3
    assert capsys.readouterr().err.count("W&B failed while logging (the service is gone)") == 1


def test_without_the_setting_wandb_is_not_started():
    run(*IMAGE[:-1])
    assert not list(Path().rglob("wandb"))


@pytest.mark.parametrize(
    "value", [None, True, 1e-05, -1, "adamw", "my photos/é", [1, None, "it's"], {"ema": None, "crop": {"on": False}}]
)
def test_an_agents_argument_gives_the_value_that_was_swept(value):
    (override,) = cli._parse(["run", "digits", f"--some.key={value}"]).overrides
    assert parse_override(override) == {"some": {"key": value}}


def test_options_stay_options_and_mistakes_are_named(capsys):
    assert cli._parse(["ablate", "digits", "--seeds=2"]).seeds == 2
    for words in (["ablate", "digits", "--sedes=3"], ["run", "digits", "--sedes", "3"]):
        with pytest.raises(SystemExit):
            cli.main(words)
        assert "unrecognized arguments: --sedes" in capsys.readouterr().err
    assert cli.main(["run", "digits", "--sede=3"]) == 2
    assert "Did you mean 'seed'" in capsys.readouterr().err
