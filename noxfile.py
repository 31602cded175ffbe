"""`nox` runs every check in the environment that it is installed in: one more would take another 5 GB."""

import argparse
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests", "simulated_gpu", "package"]
PYTEST = ("-m", "pytest", "-q", "-n", "auto", "--maxprocesses=8")


def python(session: nox.Session, *arguments: str, **environment: str) -> None:
    session.run(sys.executable, *arguments, external=True, env=environment)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the layers' contracts."""
    python(session, "-m", "ruff", "check", ".")
    python(session, "-m", "ruff", "format", "--check", ".")
    python(session, "-m", "mypy")
    session.run(str(Path(sysconfig.get_path("scripts"), "lint-imports")), external=True)


@nox.session
def tests(session: nox.Session) -> None:
    """pytest; arguments after `--` go to it. The callbacks' suites run under both of Lightning's names."""
    if session.posargs:
        python(session, "-m", "pytest", "-q", *session.posargs)
        return
    if shutil.which("nvidia-smi"):
        python(session, *PYTEST, "-m", "cuda")
    session.env["CUDA_VISIBLE_DEVICES"] = ""  # the others compare bit for bit, which holds on a CPU
    pytest = (*PYTEST, "--dist=loadfile")
    python(session, *pytest, "tests/callbacks", "tests/zoo", LIGHTNING_REG_PACKAGE="pytorch_lightning")
    python(session, *pytest)


@nox.session
def simulated_gpu(session: nox.Session) -> None:
    """The CUDA tests on a simulated device, if LIGHTNING_REG_SIMULATOR names the folder of one."""
    if not (folder := os.environ.get("LIGHTNING_REG_SIMULATOR")):
        session.skip("LIGHTNING_REG_SIMULATOR is not set")
    python(session, *PYTEST, "-p", "fake_cuda_plugin", "-m", "cuda", *session.posargs, PYTHONPATH=folder)


@nox.session
def portable(session: nox.Session) -> None:
    """The tests for macOS and Windows. The others need Linux's signals, limits or loopback device."""
    files = ["augment", "optim", "test_devices.py", "test_notebook.py", "test_systems.py"]
    python(session, *PYTEST, "--dist=loadfile", *(f"tests/{name}" for name in files))


@nox.session
def package(session: nox.Session) -> None:
    """Install a built wheel, and the committed tree through git, and run `digits` from each outside the checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        python(session, "-m", "build", "--outdir", f"{scratch}/dist", str(ROOT))
        for name, source in (("wheel", str(next(Path(scratch).glob("dist/*.whl")))), ("git", f"git+{ROOT.as_uri()}")):
            home = Path(scratch, name)
            venv.create(home)
            paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
            python(session, "-m", "pip", "--python", str(home), "install", "-q", "--no-deps", source)
            # The dependencies are borrowed. A path added this way does not bring the editable install along.
            Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            command = shutil.which("lightning-reg", path=paths["scripts"])
            with session.chdir(home):
                session.run(command, "run", "digits", "out=run", external=True)
            if (accuracy := json.loads((home / "run/summary.json").read_text())["test_acc"]) < 0.98:
                session.error(f"digits reached only {accuracy:.2%}")


@nox.session(venv_backend="venv", python="3.13")
def lowest(session: nox.Session) -> None:
    """The tests, in an environment of their own with Python and each dependency at its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + [line for lines in project["optional-dependencies"].values() for line in lines]
    pins = [f"{bound[1]}=={bound[2]}" for line in wanted if (bound := re.match(r"([\w-]+)>=([\w.]+)", line))]
    # `lightning` brings along any version of its other name.
    pins += [f"pytorch-{pin}" for pin in pins if pin.startswith("lightning==")]
    session.install("-e", ".[dev]", *pins)
    session.run("pytest", "-q", *session.posargs or ["-n", "auto", "--dist=loadfile"])


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks, beside the peers: `nox -s bench -- [NAME ...] [--device cuda] [--cifar10 FOLDER]`."""
    on_any_device = ["training", "augment", "ema", "stochastic_depth", "sweep", "placement"]
    parser = argparse.ArgumentParser("nox -s bench --")
    parser.add_argument("names", nargs="*", default=[*on_any_device, "diagnostics", "commands", "tables", "memory"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cifar10", metavar="FOLDER", help="adds the time to the stock stack's best accuracy")
    options = parser.parse_args(session.posargs)
    device = ("--device", options.device)
    for name in options.names:
        python(session, "-m", f"benchmarks.{name}", *device * (name in on_any_device))
    if options.cifar10:
        python(session, "-m", "benchmarks.time_to_accuracy", options.cifar10, *device)
