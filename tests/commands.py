"""Running the command and scripts as real processes, and in this one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_reg.cli import main

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "lightning_reg"]


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


def python(*arguments, cwd=None, **more):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**more),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def run(*arguments, out="run"):
    """Train through the command's own entry point, and return the summary."""
    resumes = any(str(word).startswith("resume=") for word in arguments)
    assert main(["run", *map(str, arguments), *[f"out={out}"] * (not resumes)]) == 0
    return json.loads(Path(out, "summary.json").read_text())


def image_folder(root, classes=("blue", "green", "red"), count=12, size=(20, 20), suffix="png"):
    """Noisy pictures whose class is their strongest colour."""
    rng = np.random.default_rng(len(str(Path(root).name)))
    for number, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        for place in range(count):
            pixels = rng.integers(0, 160, (*size, 3), np.uint8)
            pixels[..., 2 - number % 3] += np.uint8(rng.integers(10, 90))
            Image.fromarray(pixels).save(Path(root, name, f"{place:03}.{suffix}"))
    return Path(root)


# A few seconds' worth of the generic image recipe.
SMALL = ("data.image_size=16", "data.batch_size=8", "model.widths=[8]", "trainer.max_epochs=3")
