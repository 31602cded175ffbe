"""Running the command and scripts as real processes, and in this one."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image

from lightning_reg.cli import main
from lightning_reg.recipe.recipe import load_recipe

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


def outcome(folder="run"):
    last, best = (torch.load(Path(folder, name), weights_only=True) for name in ("last.ckpt", "best.ckpt"))
    return dict(best["state_dict"]), last["lightning_reg"]["live_weights"]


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


def tone(hertz, seconds=0.3, rate=8000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def audio_folder(root, count=12):
    """Tones of three pitches in noise, by four speakers."""
    rng = np.random.default_rng(0)
    for name, hertz in (("high", 1500), ("low", 300), ("middle", 700)):
        Path(root, name).mkdir(parents=True)
        for place in range(count):
            wave = tone(hertz * rng.uniform(0.7, 1.4), rng.uniform(0.2, 0.4))
            soundfile.write(
                Path(root, name, f"{'abcd'[place % 4]}_{place}.wav"), wave + rng.normal(0, 0.05, len(wave)), 8000
            )
    return Path(root)


def text_file(path, count=120):
    rng = np.random.default_rng(0)
    filler = ["the", "film", "was", "rather", "very", "plot", "and", "quite", "story"]
    rows = [
        (" ".join([*rng.choice(filler, rng.integers(3, 14)), ["good", "bad"][n % 2]]), ["+1 star", "=poor"][n % 2])
        for n in range(count)
    ]
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return Path(path)


def table_file(path, count=200):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(0, 1, (3, count))
    colours = rng.choice(["red", "blue"], count)
    y = 100 + 3 * a + 2 * (colours == "red") + 0.3 * noise
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ("a", "b", "colour", "y", "kind"),
                *zip(a, 10 * b, colours, y, np.where(y > 101, "high", "low"), strict=True),
            ]
        )
    return Path(path)


def on_small_data(recipe):
    """Make data for a bundled recipe. Return its path, and the overrides under which it trains in seconds."""
    path, settings = {
        "image": lambda: (image_folder("pictures"), ["data.image_size=16"]),
        "audio": lambda: (audio_folder("clips"), []),
        "text": lambda: (text_file("t.csv"), []),
        "tabular": lambda: (table_file("t.csv"), ["data.target=y"]),
        "corpus": lambda: (text_file("t.txt", 400), []),
    }[load_recipe(recipe).get("data.kind", "image")]()
    if recipe in ("imagenet", "fine-tune"):
        settings = ["model.name=test_resnet", "model.pretrained=false", "data.image_size=32"]
    return path, [f"data.path={path}", *settings]


_NEEDED = {
    "rotation": "{degrees: 10}",
    "color_jitter": "{brightness: 0.2}",
    "crop": "{padding: 2}",
    "dropout": "{rate: 0.2}",
    "ghost_batch_norm": "{size: 4}",
    "penalty": "{l1: 0.01}",
    "max_norm": "{radius: 0.5}",
    "swa": "{start: 0}",
    "stochastic_depth": "{rate: 0.5, blocks: model.features.2}",
    "weight_decay": "1.0",
    "albumentations": "{transform: {__class_fullname__: Compose, transforms: [{__class_fullname__: InvertImg}]}}",
}


def with_entry(name):
    """Return the override that adds a regulariser to the image recipe."""
    return f"regularize.{name}={_NEEDED.get(name, '{}')}"
