"""Nothing of the user's is overwritten or mixed, and what is printed is true."""

import csv
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.core.files import locked_output
from lightning_reg.core.folder import RunFolder
from tests.commands import COMMAND, SMALL, environment, image_folder, run, table_file, text_file

TABLE = ("tabular", "data.path=t.csv", "data.target=kind", "data.drop=y", "trainer.max_epochs=2")


@pytest.fixture(autouse=True)
def _table():
    table_file("t.csv")
    table_file("new.csv", 3)


def predict(*more, source="new.csv", out="p.csv"):
    return main(["predict", "run", source, "--out", out, *more])


def rows_of(path="p.csv"):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def leftovers():
    return [path for path in Path().rglob(".*") if not path.name.startswith(".wandb")]


def test_predict_replaces_only_its_own_files_unless_forced(capsys):
    run(*TABLE)
    assert [predict("--probabilities"), predict("--samples", "2"), predict()] == [0, 0, 0]
    Path("checked.csv").write_text("row,prediction,confidence,my verdict\n1,low,0.5,wrong\n")
    Path("link.csv").symlink_to("t.csv")
    Path("joined.csv").write_text("ticket_id,row,prediction,confidence\nT-9,1,low,0.5\n")
    Path("noted.csv").write_text("row,prediction,confidence\n1,low,0.5,checked\n")
    for name in ("t.csv", "link.csv", "joined.csv", "noted.csv", "checked.csv", "run/metrics.csv"):
        before = Path(name).read_bytes()
        assert (predict(out=name), Path(name).read_bytes()) == (2, before)
        assert "add --force" in capsys.readouterr().err
    assert (predict("--force", out="checked.csv"), rows_of("checked.csv")) == (0, rows_of())
    assert predict("--force", out="new.csv") == 2
    assert not leftovers()


def test_predict_copies_the_identifier_or_else_counts_the_rows():
    header, *rows = Path("t.csv").read_text().splitlines()
    Path("t.csv").write_text("\n".join([f"UserId,{header}", *(f"{n:04},{row}" for n, row in enumerate(rows))]))
    run(*TABLE)
    Path("ids.csv").write_text("a,b,colour,user id,userid\n1,2,red,1,007\n1,2,red,2,007\n1,2,red,3,=x\n")
    assert (predict(source="ids.csv"), [row["userid"] for row in rows_of()]) == (0, ["007", "007", "'=x"])
    assert reg.load("run").predict("ids.csv", batch_size=2).identifiers["userid"].tolist() == ["007", "007", "=x"]
    assert (predict("--batch-size", "2"), [row["row"] for row in rows_of()]) == (0, ["1", "2", "3"])


@pytest.mark.parametrize("last", ["Total,,,", "Total,6,60,", ",6.5,60,"])
def test_predict_refuses_a_row_of_totals(last, capsys):
    run(*TABLE)
    Path("new.csv").write_text(f"name,a,b,colour\nu,1,10,red\nv,2,20,red\nw,3.5,30,blue\n{last}\n")
    assert predict() == 2
    assert "line 5" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["new.csv", "new.txt"])
def test_the_encoding_belongs_to_the_file(name, capsys):
    Path("old.csv").write_text(text_file("t.csv").read_text().replace("good", "très"), encoding="cp1252")
    run("text", "data.path=old.csv", "data.encoding=cp1252", "trainer.max_epochs=2")
    answers = []
    for encoding, option in (("utf-8", []), ("utf-16", ["--encoding", "utf-16"])):
        Path(name).write_text("text\ntrès\n", encoding=encoding)
        assert predict(*option, source=name) == 0
        answers.append(rows_of())
    assert answers[0] == answers[1]
    capsys.readouterr()
    assert predict(source=name) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert "--encoding" in line


@pytest.mark.parametrize(
    "command",
    [
        ["cp", "other.yaml", "copy.yaml"],
        ["run", "language-model", "data.path=other.yaml"],
        ["run", "text", "data.path=texts.csv", "regularize.synonyms.synonyms=other.yaml"],
    ],
)
def test_other_text_files_in_another_encoding_get_one_line(command, capsys):
    text_file("texts.csv")
    Path("other.yaml").write_text("seed: 1\n", encoding="utf-16")
    assert main(command) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert "is not text in utf-8" in line.lower()


def test_two_commands_on_one_run_or_output_exclude_each_other(capsys):
    run(*TABLE)
    before = Path("run/recipe.yaml").read_text()
    for lock, command in (
        (RunFolder(Path("run")).locked(), ["run", "resume=run", "trainer.max_epochs=3"]),
        (locked_output(Path("p.csv")), ["predict", "run", "new.csv", "--out", "p.csv"]),
        (locked_output(Path("run/export")), ["export", "run"]),
    ):
        with lock:
            assert main(command) == 2
            assert "in use by another command" in capsys.readouterr().err
            assert command[0] != "run" or Path("run/recipe.yaml").read_text() == before
        assert main(command) == 0


def started(*arguments, until):
    process = subprocess.Popen([*COMMAND, *arguments], env=environment(), stderr=subprocess.PIPE, text=True)
    while not until():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process


def test_a_run_under_way_is_locked_until_its_process_is_gone(capsys):
    endless = ["trainer.max_epochs=100000", "regularize=null", "out=run"]
    with started("run", *TABLE, *endless, until=Path("run/last.ckpt").exists) as process:
        assert main(["run", "resume=run"]) == 2
        process.kill()
    assert "'run' is in use" in capsys.readouterr().err
    assert main(["run", "resume=run", "trainer.max_time=00:00:00:00"]) == 0


def test_a_signal_leaves_no_partial_predictions():
    run(*TABLE)
    slow = ["predict", "run", "t.csv", "--out", "p.csv", "--samples", "1000", "--batch-size", "1"]
    with started(*slow, until=lambda: list(Path().glob(".*.partial"))) as process:
        process.terminate()
        process.communicate()
    assert (process.returncode, leftovers(), Path("p.csv").exists()) == (143, [], False)


@pytest.fixture
def disk_of():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def run_with(size, arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            return main(arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    yield run_with
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [10, 2000, 40_000])
def test_a_full_disk_in_a_run_is_one_line(disk_of, size, capsys):
    assert disk_of(size, ["run", *TABLE, "model.widths=[2]", "trainer.enable_progress_bar=false", "out=run"]) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("Warning"))
    assert "File too large" in line
    assert not leftovers()


@pytest.mark.parametrize("size", [10, 5000])
def test_a_full_disk_in_an_export_is_one_line(disk_of, size, capsys):
    run(*TABLE, "model.widths=[2]")
    capsys.readouterr()
    assert disk_of(size, ["export", "run"]) == 1
    assert capsys.readouterr().err.strip().endswith("File too large.")
    assert (leftovers(), Path("run/export").exists()) == ([], False)


@pytest.mark.parametrize(
    "setting",
    [
        *("max_time=600", "max_time=1:00:00", "max_time={minute: 3}", "gradient_clip_algorithm=2", "profiler=1"),
        *("accumulate_grad_batches=0", "check_val_every_n_epoch=0", "val_check_interval=0", "max_epochs=1.5"),
    ],
)
def test_a_wrong_trainer_setting_is_named_before_anything_is_written(setting, capsys):
    assert main(["run", *TABLE, f"trainer.{setting}", "out=run"]) == 2
    assert capsys.readouterr().err.startswith(f"trainer.{setting.partition('=')[0]}: ")
    assert not Path("run").exists()


def test_trainer_settings_are_converted_to_their_types():
    assert run(*TABLE, "trainer.max_epochs=3e0", "trainer.max_time=1:00:00:00", "trainer.benchmark=0")["epochs"] == 3


def test_what_was_left_out_is_in_the_closing_lines_the_summary_and_the_report(capsys):
    Path("t.csv").write_text(Path("t.csv").read_text() + "1,2,red,3,\n")
    (note,) = run(*TABLE)["data_notes"]
    assert note.startswith("1 row(s) without a target are left out")
    assert note in capsys.readouterr().out
    assert note[:40] in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ([], []),
        (["flip={}"], ["augmented"]),
        (["label_smoothing=0.1"], ["smoothed"]),
        (["mix={}"], ["augmented", "Mixing"]),
    ],
)
def test_the_report_names_only_what_the_recipe_does(entries, said):
    run(
        "image", f"data.path={image_folder('photos')}", *SMALL, "regularize=null", *(f"regularize.{e}" for e in entries)
    )
    page = Path("run/report.html").read_text()
    assert [word for word in ("augmented", "smoothed", "Mixing") if word in page] == said


def test_early_stopping_is_said_to_have_ended_a_run_only_if_epochs_were_left(capsys):
    stalled = [*TABLE, "regularize.early_stopping={patience: 2, min_delta: 9}"]
    for epochs, is_early in ((3, False), (9, True)):
        summary = run(*stalled, f"trainer.max_epochs={epochs}", out=f"run{epochs}")
        assert (summary["epochs"], summary["stopped_early"]) == (3, is_early)
        assert ("more regularize.early_stopping.patience" in capsys.readouterr().out) == is_early
    assert run("resume=run9", "regularize.early_stopping.patience=4", out="run9")["epochs"] == 5
    run(*TABLE, "trainer.max_epochs=9", "regularize.early_stopping.stopping_threshold=9")
    assert "Early stopping ended the run.\n" in capsys.readouterr().out


def test_thousands_of_classes_are_scored_whole_and_pictured_from_a_sample(monkeypatch):
    whole = run(*TABLE, "calibrate=false", out="whole")
    monkeypatch.setattr("lightning_reg.runs.evaluation._MOST_OUTPUTS_KEPT", 20)
    sampled = run(*TABLE, "calibrate=false")
    assert [sampled[name] for name in ("test_loss", "val_acc")] == pytest.approx([whole["test_loss"], whole["val_acc"]])
    assert "10 samples" in Path("run/report.html").read_text()
