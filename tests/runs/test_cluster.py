"""Jobs under SLURM, which is played by its environment variables, its signals and a stand-in for `scontrol`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import lightning_reg as reg
from lightning_reg.cli import main
from tests import toys
from tests.commands import COMMAND, SMALL, environment, image_folder, outcome, python, run, table_file
from tests.runs.saboteur import Scheduler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")

SIGNALLED = "regularize.scheduler.class_path=tests.runs.saboteur.Scheduler"
IMAGE = ("image", "data.path=photos", *SMALL, "trainer.accelerator=cpu", "regularize.dropout.rate=0.2", SIGNALLED)
TABLE = ("tabular", "data.path=t.csv", "data.target=kind", "trainer.max_epochs=2", "trainer.accelerator=cpu")
JOB = {"JOB_ID": "4711", "JOB_NAME": "train", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("unbroken")):
        image_folder("photos")
        run(*IMAGE)
        return Path("run").absolute()


@pytest.fixture
def slurm(monkeypatch):
    """Enter a job, and return a function that sets more of its variables."""
    image_folder("photos")
    table_file("t.csv")
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    set_variables(**JOB)
    return set_variables


def requests():
    return Path("requests").read_text().splitlines() if Path("requests").exists() else []


def signalled(signal, *arguments, **more):
    command = [*COMMAND, *arguments]
    return subprocess.run(command, env=environment(SIGNAL=signal, **more), capture_output=True, text=True, timeout=300)


def assert_same_run(folder, other):
    toys.assert_same(outcome(folder), outcome(other))
    assert Path(folder, "metrics.csv").read_text() == Path(other, "metrics.csv").read_text()


@pytest.mark.parametrize(
    ("signal", "more", "saved_step"),
    [
        ("USR1@step@5", ["out=run"], 6),
        ("USR1@validation@8", [], 8),
        ("USR1@end@12", [], 12),
        ("USR1@step@1", ["data.num_workers=1"], 2),
        ("TERM@step@6", ["data.num_workers=1", "out=run"], 7),
    ],
)
def test_a_preempted_job_goes_on_bit_for_bit_with_the_same_command(unbroken, slurm, signal, more, saved_step):
    done = signalled(signal, "run", *IMAGE, *more)
    is_warned = signal.startswith("USR1")  # after SIGTERM, SLURM queues the job again by itself
    assert (done.returncode, requests()) == ((138, ["requeue 4711"]) if is_warned else (143, [])), done.stderr
    (last,) = Path().rglob("last.ckpt")
    assert torch.load(last)["global_step"] == saved_step
    slurm(RESTART_COUNT=1)
    assert main(["run", *IMAGE, *more]) == 0
    assert list(Path().rglob("last.ckpt")) == [last]
    assert_same_run(last.parent, unbroken)
    assert not list(Path().rglob("hpc_ckpt_*"))


def test_an_attempt_takes_up_only_the_folders_of_its_own_job_and_command(slurm, capsys):
    def folders_after(*more, **variables):
        slurm(**variables)
        assert main(["run", *TABLE, *more]) == 0
        return len(list(Path("runs").iterdir()))

    assert [folders_after(), folders_after(), folders_after("seed=1"), folders_after("out=named")] == [1, 2, 3, 3]
    assert main(["run", *TABLE, "out=named"]) == 2
    assert folders_after(JOB_ID=4712, RESTART_COUNT=1) == 4
    assert main(["run", *TABLE, "out=named"]) == 2
    # The script starts again from the top, and its finished commands have nothing left to do.
    assert folders_after("seed=2", JOB_ID=4711) == 5
    assert [folders_after(), folders_after(), folders_after("seed=1"), folders_after("out=named")] == [5] * 4
    assert folders_after() == 6


WARNED_WHILE_STARTING = """
import os, signal, sys
from lightning_reg import cli
from lightning_reg.core import folder

def warned(function):
    def call(*arguments):
        result = function(*arguments)
        os.kill(os.getpid(), signal.SIGUSR1)
        return result
    return call

{patch}
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "patch", ["cli._prepare = warned(cli._prepare)", "folder.claim_folder = warned(folder.claim_folder)"]
)
def test_a_warning_before_training_is_answered_too(unbroken, slurm, patch):
    command = [sys.executable, "-c", WARNED_WHILE_STARTING.format(patch=patch), "run", *IMAGE, "out=run"]
    assert (subprocess.run(command, env=environment(), timeout=300).returncode, requests()) == (138, ["requeue 4711"])
    slurm(RESTART_COUNT=1)
    run(*IMAGE)
    assert_same_run("run", unbroken)


def test_a_script_that_extends_its_run_and_copies_its_data_starts_again(slurm):
    run(*TABLE)
    run("resume=run", "trainer.max_epochs=4")
    slurm(RESTART_COUNT=1)
    Path("t.csv").rename("scratch.csv")
    assert run(*TABLE, "data.path=scratch.csv")["epochs"] == 4


def test_a_warning_to_all_of_a_studys_processes_stops_it_quietly(slurm):
    command = [*COMMAND, "tune", *TABLE, "regularize=null", "--over=trainer.max_epochs=1,100000", "--jobs=2", "out=s"]
    options = {"env": environment(), "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        while not list(Path().glob("s/trials/*.json")) and process.poll() is None:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGUSR1)
        said = process.communicate(timeout=200)[1]
    assert (process.returncode, requests()) == (138, ["requeue 4711"])
    assert said.strip().splitlines()[-1] == "Stopped. Job 4711 is queued again, and will go on from here.", said
    assert "died unexpectedly" not in said


def test_one_task_of_an_array_is_queued_again_and_a_refusal_says_how_to_go_on(slurm, monkeypatch, capsys):
    slurm(ARRAY_JOB_ID=4711, ARRAY_TASK_ID=3)
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> requests\nexit 1\n')
    monkeypatch.setenv("SIGNAL", "USR1@step@1")
    assert (main(["run", *TABLE, SIGNALLED, "out=run"]), requests()) == (138, ["requeue 4711_3"])
    assert "could not be queued again" in (message := capsys.readouterr().err)
    assert "lightning-reg run resume=run" in message
    assert run(*TABLE, SIGNALLED)["epochs"] == 2


def srun(signal, out, **more):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"SIGNAL": signal, "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "MASTER_PORT": port} | more
    command = [*COMMAND, "run", *IMAGE, "trainer.devices=2", f"out={out}"]
    tasks = [subprocess.Popen(command, env=environment(SLURM_PROCID=n, SLURM_LOCALID=n, **shared)) for n in "01"]
    try:
        return [task.wait(300) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


def test_all_tasks_stop_at_one_step_whichever_is_signalled(slurm):
    assert srun("", "unbroken") == [0, 0]
    assert (srun("USR1@setup@0", "run"), torch.load("run/last.ckpt")["global_step"]) == ([138, 0], 1)
    assert srun("USR1@step@2", "run", SLURM_RESTART_COUNT="1") == [138, 0]
    assert torch.load("run/last.ckpt")["global_step"] == 3
    assert srun("TERM@step@4", "run", SLURM_RESTART_COUNT="2") == [143, 0]
    assert (torch.load("run/last.ckpt")["global_step"], requests()) == (5, ["requeue 4711"] * 2)
    assert srun("", "run", SLURM_RESTART_COUNT="3") == [0, 0]
    assert_same_run("run", "unbroken")
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["device"], summary["processes"], summary["batch_size"]) == ("cpu", 2, 16)


def test_another_jobs_checkpoint_in_the_working_folder_is_not_read(unbroken, slurm):
    def studies(name):
        own = {"regularize": {"ema": {}}, "trainer": {"max_epochs": 2, "accelerator": "cpu"}}
        options = {"seeds": 2, "jobs": 1}
        theirs = reg.ablate(own, module=toys.Toy, data=toys.loaders(), out=f"{name}-own", metric="val_loss", **options)
        ours = {"extends": "tabular", "data": {"path": "t.csv", "target": "kind"}, "trainer": own["trainer"]}
        return theirs.rows, reg.ablate(ours, out=name, **options).rows

    clean = studies("clean")
    Path("hpc_ckpt_1.ckpt").write_bytes((unbroken / "last.ckpt").read_bytes())
    slurm(NTASKS_PER_NODE=1)
    assert studies("beside") == clean
    run(*IMAGE)
    assert_same_run("run", unbroken)


def test_a_preempted_study_goes_on_in_its_folder(slurm, monkeypatch):
    command = ["tune", *TABLE, SIGNALLED, "--over", "trainer.max_epochs=1,3", "--no-refine", "--jobs", "1"]
    monkeypatch.setenv("SIGNAL", "USR1@step@4")
    assert (main(command), requests()) == (138, ["requeue 4711"])
    (first,) = Path("runs").glob("*/trials/*.json")
    written = first.stat().st_mtime_ns
    slurm(RESTART_COUNT=1)
    assert main(command) == 0
    assert [file.parent for file in Path("runs").glob("*/trials/*.json")] == [first.parent] * 2
    assert first.stat().st_mtime_ns == written


def test_under_your_own_trainer_lightnings_requeue_saves_between_two_steps(slurm, monkeypatch):
    def fit(seed=0):
        def table():
            return reg.TabularDataModule(toys.dataset(48, 0), val_path=toys.dataset(20, 1), batch_size=8)

        return toys.fit([reg.EMA(0.8), reg.SAM(), reg.ExactResume(), Scheduler()], data=table, seed=seed)[0]

    unbroken = fit()
    monkeypatch.setenv("SIGNAL", "USR1@step@7")
    toys.assert_same(fit(), unbroken)
    assert (torch.load("hpc_ckpt_1.ckpt")["global_step"], requests()) == (8, ["requeue 4711"])
    toys.assert_same(fit(seed=1), unbroken)


DOWNLOADING = """
import os, time
from pathlib import Path
import numpy as np
from torchvision import datasets
import lightning_reg as reg

class Fetched:
    def __init__(self, folder, train, download=False):
        if download and not Path(folder, "complete").exists():
            Path(f"fetched-by-{os.getpid()}").touch()
            time.sleep(1)
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, "complete").touch()
        self.data = np.random.default_rng(train).integers(0, 256, (20, 4, 4, 3), np.uint8)
        self.targets, self.classes = [0, 1] * 10, ["a", "b"]

datasets.CIFAR10 = Fetched
data = reg.ImageDataModule("cifar10", download=True)
os.fork()
assert data.num_classes == 2
"""


def test_one_process_downloads_and_the_others_wait():
    python("-c", DOWNLOADING, TORCH_HOME="torch")
    assert len(list(Path().glob("fetched-by-*"))) == 1
