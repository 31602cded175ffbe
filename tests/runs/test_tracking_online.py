"""The real W&B client, its `sync` and its agent, against a server of ours that fails in the ways that real ones do."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import wandb

import lightning_reg as reg
from lightning_reg import cli
from lightning_reg.recipe.recipe import load_recipe
from lightning_reg.runs import wandb_client
from lightning_reg.runs.tracking import Tracker
from tests.commands import COMMAND, ROOT, environment, python, run, table_file
from tests.runs.wandb_server import KEY, Server

TABLE = ("tabular", "data.path=table.csv", "data.target=kind", "trainer.max_epochs=3", "trainer.log_every_n_steps=1")
TRACKED = (
    *TABLE,
    "wandb.project=demo",
    "regularize.outage.class_path=tests.runs.wandb_server.Outage",
    "regularize.fault.class_path=tests.runs.saboteur.Saboteur",
)


@pytest.fixture(autouse=True)
def server(monkeypatch):
    table_file("table.csv")
    server = Server()
    wandb.teardown()  # the client reads the environment once
    for name, value in {
        "WANDB_MODE": "online",
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": KEY,
        "WANDB_CONFIG_DIR": str(Path(".wandb-config").absolute()),
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1",
    }.items():
        monkeypatch.setenv(name, value)
    yield server
    server.set_fault(None)
    wandb.teardown()
    server.set_fault("refuses")


@pytest.fixture
def outage(monkeypatch):
    """Have the server fail in the second epoch."""

    def plan(fault):
        monkeypatch.setenv("OUTAGE", fault)
        monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")

    return plan


def sync(printed, server, cwd=None):
    """Run the printed command as from a new shell, which does not know this process's W&B service."""
    server.set_fault(None)
    words = shlex.split(printed.partition("upload it with: ")[2].splitlines()[0])
    python("-m", *words, cwd=cwd, WANDB_FINISH_TIMEOUT="0", WANDB_SERVICE="")


def steps_trained(found):
    assert [row["_step"] for row in found.history] == list(range(len(found.history)))
    return [row["trainer/global_step"] for row in found.history if "train_loss_step" in row]


def assert_whole(server, folder="run", parts=1):
    (found,) = server.runs.values()
    summary = json.loads(Path(folder, "summary.json").read_text())
    assert [row["epoch"] for row in found.history if "val_loss" in row] == list(range(summary["epochs"]))
    assert steps_trained(found) == list(range(steps_trained(found)[-1] + 1))
    assert (found.summary["val_loss"], found.summary["test_acc"]) == (summary["val_loss"], summary["test_acc"])
    assert found.pictures.count("curves") == found.pictures.count("confusion") == parts
    assert found.config["trainer"]["max_epochs"] == summary["epochs"]
    assert server.models()[-1] == Path(folder, "best.ckpt").read_bytes()
    assert found.exit_code == 0


def test_a_healthy_server_gets_everything_and_nothing_is_left_to_upload(server, capsys):
    run(*TRACKED)
    assert_whole(server)
    assert f"/team/demo/runs/{next(iter(server.runs))}\n" in capsys.readouterr().out
    assert not list(Path("run/wandb").glob("offline-*"))


@pytest.mark.parametrize("fault", ["refuses", "fails", "loses files"])
def test_after_an_outage_in_mid_run_the_sync_is_whole(server, outage, fault, capsys):
    outage(fault)
    run(*TRACKED)
    assert not server.models()
    sync(capsys.readouterr().out, server)
    assert_whole(server)


def test_the_command_prints_its_results_before_it_waits_and_a_signal_then_loses_nothing(server, outage, monkeypatch):
    outage("hangs")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "4")
    with subprocess.Popen(
        [*COMMAND, "run", *TRACKED, "out=run"],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stdout if line.startswith("Files are in"))
        while "confusion" not in Path("run/wandb/history/rows.jsonl").read_text():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)  # answered as Ctrl-C is, which a background job would ignore
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGTERM
    sync(errors, server)
    assert_whole(server)


def test_a_stop_during_an_outage_says_how_to_upload_what_there_is(server, outage, monkeypatch, capsys):
    outage("hangs")
    monkeypatch.setenv("FAULT", "SIGTERM@5")
    assert cli.main(["run", *TRACKED, "out=run"]) == 128 + signal.SIGTERM
    sync(capsys.readouterr().err, server)
    (found,) = server.runs.values()
    assert (steps_trained(found), found.exit_code) == ([0, 1, 2, 3, 4], 1)


def test_a_slow_upload_is_not_cut_off_while_it_moves(server, monkeypatch):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "3")
    server.seconds_per_megabyte = 0.15
    Path("best.ckpt").write_bytes(bytes(64 * 2**20))
    tracker = Tracker("demo")
    tracker.start(load_recipe("digits"), Path(), None)
    assert "/runs/" in tracker.finish({}, {}, Path("best.ckpt"))
    assert len(server.models()[0]) == 64 * 2**20


@pytest.mark.parametrize("parts", ["offline offline", "online online", "offline online", "online unreachable"])
def test_a_resume_continues_the_steps(server, parts, monkeypatch, capsys):
    first, second = parts.split()
    run(*TRACKED, f"wandb.mode={first}", "trainer.max_epochs=2")
    capsys.readouterr()
    if second == "unreachable":
        wandb.teardown()
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
        server.set_fault("refuses")
    run("resume=run", "trainer.max_epochs=4", f"wandb.mode={second.replace('unreachable', 'online')}")
    assert len(list(Path("run/wandb").glob("offline-*"))) == (second != "online")
    if second != "online":
        sync(capsys.readouterr().out, server)
    assert_whole(server, parts=2)


def test_rows_that_a_killed_run_never_sent_are_sent_by_its_resume(server):
    killed = subprocess.run(
        [*COMMAND, "run", *TRACKED, "out=run"], env=environment(OUTAGE="refuses", FAULT="SIGKILL@6"), timeout=200
    )
    assert killed.returncode == -signal.SIGKILL
    (found,) = server.runs.values()
    assert len(steps_trained(found)) < 5
    with Path("run/wandb/history/rows.jsonl").open("a") as rows:
        rows.write('{"half a')
    server.set_fault(None)
    run("resume=run")
    steps = steps_trained(found)
    assert len(steps) > 5
    assert steps == list(range(steps[-1] + 1))


def test_a_run_folder_syncs_whole_on_another_machine(server):
    run(*TRACKED, "wandb.mode=offline")
    shutil.copytree("run", "elsewhere/renamed")
    for folder in ("run", os.environ["WANDB_DATA_DIR"], os.environ["WANDB_CACHE_DIR"]):
        shutil.rmtree(folder, ignore_errors=True)
    sync("upload it with: wandb sync wandb", server, cwd="elsewhere/renamed")
    assert_whole(server, "elsewhere/renamed")


def test_a_study_waits_for_a_dead_server_once(server, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    server.set_fault("hangs")
    modes, open_run = [], wandb_client.open_run
    monkeypatch.setattr(wandb_client, "open_run", lambda *a, **more: modes.append(more["mode"]) or open_run(*a, **more))
    recipe = load_recipe(TABLE[0], [*TABLE[1:], "wandb.project=demo"])
    result = reg.tune(recipe, "regularize.weight_decay=0.1,0.2,0.3", refine=False, out="study", jobs=1)
    assert modes == ["online", "offline", "offline", "offline"]
    sync(str(result), server)
    synced = [found for found in server.runs.values() if found.exit_code == 0]
    assert [found.fields["groupName"] for found in synced] == ["study"] * 3
    assert all(found.history and "val_loss" in found.summary for found in synced)
    again = reg.tune(recipe, "regularize.weight_decay=0.1,0.2,0.3", refine=False, out="study", jobs=1)
    assert "W&B" not in str(again)


def test_a_study_that_is_stopped_says_how_to_upload(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "SIGINT@2")
    assert (
        cli.main(["tune", *TRACKED, "wandb.mode=offline", "--over=regularize.weight_decay=0.1,0.2", "--jobs=1"]) == 130
    )
    assert "1 trial(s) recorded offline; upload it with: wandb sync" in capsys.readouterr().err


def test_an_offline_run_of_the_users_keeps_each_model_that_it_is_given(server):
    with wandb.init(project="demo", mode="offline"):
        for seed in (1, 2):
            reg.run(TABLE[0], [*TRACKED[1:], "trainer.max_epochs=1", f"seed={seed}", f"out={seed}"])
    sync("upload it with: wandb sync wandb", server)
    assert server.models() == [Path(folder, "best.ckpt").read_bytes() for folder in "12"]


def test_a_run_of_the_users_is_joined_and_left_open(server, capsys):
    with wandb.init(project="theirs", config={"seed": 7, "note": "mine"}) as theirs:
        theirs.log({"own": 1})
        first = reg.run(TABLE[0], [*TABLE[1:], "out=first"])
        assert "left open" in first.wandb
        assert "seed=0, not 7" in (said := capsys.readouterr().err)
        assert f"W&B: {first.wandb}" in said
        assert theirs.summary["test_acc"] == first.summary["test_acc"]
        assert not server.artifacts
        assert not list(Path(theirs.dir).rglob("*.png"))
        reg.run(TABLE[0], [*TABLE[1:], "wandb.mode=disabled", "trainer.max_epochs=1"])
        reg.run(TABLE[0], [*TRACKED[1:], "trainer.max_epochs=2", "out=second"])
        theirs.log({"own": 2})
    (found,) = server.runs.values()
    assert [row["epoch"] for row in found.history if "val_loss" in row] == [0, 1, 2, 0, 1]
    assert [row["own"] for row in found.history if "own" in row] == [1, 2]
    assert (found.config["seed"], found.config["note"], found.config["trainer"]["max_epochs"]) == (7, "mine", 2)
    assert (found.pictures.count("curves"), server.models()) == (1, [Path("second/best.ckpt").read_bytes()])


def test_inside_an_agents_function_a_run_is_joined_and_a_studys_trials_are_not(server, monkeypatch):
    for name in ("WANDB_SWEEP_ID", "WANDB_ENTITY", "WANDB_PROJECT"):
        monkeypatch.setenv(name, "")  # the agent leaves these set
        monkeypatch.delenv(name)
    server.sweep, server.queue = "program: none", [{"optimizer.lr": 0.02}]

    def train():
        with wandb.init() as theirs:
            reg.run(TABLE[0], [*TABLE[1:], *(f"{key}={value}" for key, value in theirs.config.items())])
            recipe = load_recipe(TABLE[0], [*TABLE[1:], "wandb.project=trials"])
            reg.tune(recipe, "regularize.weight_decay=0.1,0.2", refine=False, jobs=1)

    wandb.agent("team/demo/sweep", train, count=1)
    swept = server.runs.pop("swept0")
    assert len([row for row in swept.history if "val_loss" in row]) == 3
    assert [(r.fields["project"], r.fields.get("sweep")) for r in server.runs.values()] == [("trials", None)] * 2
    assert not any("optimizer.lr" in found.config for found in server.runs.values())


def agent(server, sweep, parameters):
    server.sweep, server.queue = sweep, [parameters]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # it starts plain `python`
    python("-m", "wandb", "agent", "team/demo/sweep", "--count", 1, PATH=path)
    assert {run_id: found.exit_code for run_id, found in server.runs.items()} == {"swept0": 0}
    return server.runs["swept0"]


def test_the_bundled_sweep_runs_under_an_agent(server):
    shutil.copytree(ROOT / "recipes/sweep", ".", dirs_exist_ok=True)
    values = {"optimizer.lr": 1e-05, "regularize.label_smoothing.epsilon": 0.05, "regularize.crop": None}
    found = agent(server, Path("sweep.yaml").read_text(), values | {"trainer.max_epochs": 1, "model.widths": [4]})
    (folder,) = Path("runs").iterdir()
    recipe = load_recipe(folder / "recipe.yaml")
    assert {key: recipe.get(key) for key in values} == values
    assert (found.fields["project"], found.fields["sweep"]) == ("demo", "sweep")
    assert found.summary["val_loss"] == json.loads((folder / "summary.json").read_text())["val_loss"]
    assert values.items() <= found.config.items()
    assert not {"optimizer", "lr"} & found.config.keys()
    assert found.config["regularize"]["weight_decay"] == 0.1


def test_an_agent_can_start_the_command_itself_with_nested_parameters(server):
    command = json.dumps([*COMMAND, "run", *TABLE, "out=sweep", "${args}"])
    nested = {"optimizer": {"lr": 0.02}, "trainer": {"enable_progress_bar": False}}
    found = agent(server, f"program: none\ncommand: {command}", nested)
    assert load_recipe("sweep/swept0/recipe.yaml").get("optimizer.lr") == 0.02
    assert nested.items() <= found.config.items()
    assert found.config["trainer.max_epochs"] == 3
