"""Whole commands, start-up included: wall time, and how time and memory grow with the input."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import markdown_table

COMMAND = [sys.executable, "-m", "lightning_reg"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": ENVIRONMENT}


def timed(*arguments: object, **environment: str) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of one command."""
    return timed_python(*COMMAND[1:], *arguments, **environment)


def timed_python(*arguments: object, **environment: str) -> tuple[float, float]:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], **QUIET | {"env": ENVIRONMENT | environment})
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def start_up() -> list[list[str]]:
    rows = [[f"`{word}`", f"{min(timed(word)[0] for _ in range(5)):.2f} s"] for word in ("--help", "ls")]
    for label, out in (("first run, which compiles the kernels", "cold"), ("later runs", "warm")):
        seconds, _ = timed("run", "digits", f"out={out}", NUMBA_CACHE_DIR="kernels")
        accuracy = json.loads(Path(out, "summary.json").read_text())["test_acc"]
        rows.append([f"`run digits`, {label}", f"{seconds:.1f} s, {accuracy:.1%} test accuracy"])
    return rows


def ablation() -> list[list[str]]:
    together, _ = timed("ablate", "digits", "--seeds", 3, "out=study")
    variants = [line.split(",")[0] for line in Path("study/results.csv").read_text().splitlines() if ",0," in line[:30]]
    changes = [
        {"full": "seed=0", "none": "regularize=null"}.get(v, f"regularize.{v.split()[-1]}=null") for v in variants
    ]
    apart = 3 * sum(timed("run", "digits", change)[0] for change in changes)  # one seed is timed, for three
    return [["`ablate digits --seeds 3`", f"{together:.0f} s, against {apart:.0f} s apart: {apart / together:.1f}×"]]


def growth() -> list[list[str]]:
    rng, rows = np.random.default_rng(0), []
    words = [f"w{number}x" for number in range(5000)]
    for kind, settings in (("tabular", ["data.target=label", "data.drop=text"]), ("text", [])):
        costs = []
        for count in (20_000, 200_000):
            lines = (
                f"{' '.join(random.choices(words, k=12))},{a:.4f},{b:.2f},c{n % 9},{'ab'[int(a > 0)]}\n"
                for n, (a, b) in enumerate(rng.normal(size=(count, 2)))
            )
            Path(f"{count}.csv").write_text("text,a,b,c,label\n" + "".join(lines))
            train = timed(
                "run", kind, f"data.path={count}.csv", *settings, "trainer.max_steps=50", f"out={kind}{count}"
            )
            costs.append([train, timed("predict", f"{kind}20000", f"{count}.csv", "--out", "p.csv")])
        for label, small, large in zip((f"`run {kind}`, 50 steps", f"`predict`, {kind}"), *costs, strict=True):
            rows.append(
                [
                    f"{label}, 20,000 and 200,000 rows",
                    f"{small[0]:.1f} and {large[0]:.1f} s, {small[1]:.0f} and {large[1]:.0f} MB",
                ]
            )
    return rows


def kills(count: int = 20) -> list[list[str]]:
    """Kill runs at random moments after their folder appears, and resume each."""
    from lightning_reg.cli import main

    def weights(folder: str) -> list[torch.Tensor]:
        best, last = (torch.load(Path(folder, name)) for name in ("best.ckpt", "last.ckpt"))
        return [*best["state_dict"].values(), *last["lightning_reg"]["live_weights"].values()]

    recipe = ["run", "digits", "trainer.max_epochs=8", "trainer.enable_progress_bar=false"]
    main([*recipe, "out=unbroken"])
    seconds, same = json.loads(Path("unbroken/summary.json").read_text())["fit_seconds"], 0
    for number in range(count):
        process = subprocess.Popen([*COMMAND, *recipe, f"out={number}"], **QUIET)
        while not Path(f"{number}/run.json").exists():
            time.sleep(0.01)
        time.sleep(random.Random(number).uniform(0, seconds))
        process.kill()
        process.wait()
        main(["run", f"resume={number}"])
        same += all(map(torch.equal, weights(str(number)), weights("unbroken")))
    return [[f"{count} random `kill -9`s, each resumed", f"{same} bit-identical"]]


if __name__ == "__main__":
    parts = {function.__name__: function for function in (start_up, ablation, growth, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; default: all")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        found = [row for name in parser.parse_args().parts or parts for row in parts[name]()]
    print(markdown_table(["Command", "Result"], found))
