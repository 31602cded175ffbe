"""Writes the stored files of the installed release: python -m tests.stored.write FOLDER

Run it once for each new format. The tests train on the same made-up data, so they take it from here too.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import openpyxl
import torch
from PIL import Image

import lightning_reg as reg
from lightning_reg.core.formats import FORMAT_VERSION
from tests import toys
from tests.commands import audio_folder, image_folder, run, table_file, text_file


def book(path):
    Path(path).write_text(text_file(path).read_text().replace(",", " "))
    return Path(path)


def untidy_workbook(path):
    """What format 1 read as numbers and as one category, with an identifier, and a sheet that it did not read."""
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet()):
        sheet.append(["Id", "price", "height", "gene", "zip", "start", "kind"])
        for n in range(90):
            cells = [f"{'$€'[n % 2]}{n % 41}", f"5'{n % 10}", ["AA", "Aa", "bb"][n % 3], f"0{n % 7}", f"{n % 4}:30"]
            sheet.append([n, *cells, ["P", "p", "q"][n % 3]])
    book.save(f"{path}.xlsx")
    return Path(f"{path}.xlsx")


def scans_with_copies(path):
    rng = np.random.default_rng(0)
    for number in range(40):
        folder = Path(path, "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        scan = Image.fromarray(rng.integers(0, 2000 + 1000 * (number % 2), (8, 8), np.uint16))
        for name in (f"{number}.png", f"{number} - Copy.png"):
            scan.save(folder / name)
    return Path(path)


# For each kind: what writes its data, its recipe, and inputs to predict on.
RUNS = {
    "image": (
        image_folder,
        "image data.image_size=16 data.batch_size=8 model.name=small_resnet model.widths=[4] model.bf16=false "
        "regularize.dropout.rate=0.2 regularize.stochastic_depth.rate=0.2 regularize.swa.start=1",
        "data/red",
    ),
    "audio": (
        audio_folder,
        "audio data.duration=0.5 data.batch_size=8 data.n_mels=8 model.width=2 model.depth=1 model.bf16=false",
        "data/low",
    ),
    "text": (
        text_file,
        "text model.width=4 model.filters=4 model.bf16=false regularize.sam={}",
        ["the film was good", "quite bad"],
    ),
    "regression": (
        table_file,
        "tabular data.target=y data.drop=kind model.widths=[4] regularize.max_norm.radius=3",
        [{"a": 1.5, "b": 0, "colour": "red"}, {"a": -0.5, "b": 3, "colour": "blue"}],
    ),
    "untidy-table": (
        untidy_workbook,
        "tabular data.target=kind model.widths=[4]",
        [{"Id": 7, "price": "€3", "height": "5'9", "gene": "aA", "zip": "04", "start": "2:30"}],
    ),
    "scans": (
        scans_with_copies,
        "image data.image_size=8 data.batch_size=8 model.widths=[4] model.bf16=false",
        ["data/a/0.png", "data/b/1.png"],
    ),
    "corpus": (
        book,
        "language-model data.context=8 data.vocab_size=260 model.width=4 model.depth=1 model.heads=1 "
        "model.num_experts=2 model.bf16=false",
        ["the film was", "rather very"],
    ),
}


def answers(path, kind):
    found = reg.load(path).predict(RUNS[kind][2])
    return (found.prediction if found.confidence is None else found.confidence).tolist()


class PartlyFrozen(toys.Toy):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)


def fit_own_module(*more, **options):
    callbacks = [
        reg.EMA(0.8),
        reg.SWA(1),
        reg.EarlyStopping(patience=100),
        reg.ExactResume(),
        reg.OverfitMonitor(),
        reg.LabelSmoothing(3),
        reg.WeightPenalty(l1=0.01, l2=0.01),
        reg.SpectralNorm(),
        reg.StochasticDepth(0.5, blocks=toys.Block),
        reg.DropoutSchedule(0.2),
    ]
    return toys.fit([*callbacks, *more], make=PartlyFrozen, **options)[0]


def write_run(kind, folder):
    make_data, recipe, _ = RUNS[kind]
    run(*recipe.split(), f"data.path={make_data('data')}", "trainer.max_epochs=3")
    reg.export("run")
    shutil.copytree("run", folder, ignore=shutil.ignore_patterns("report.html", "model.pt2"))
    for name in ("recipe.yaml", "run.json"):
        (folder / name).write_text((folder / name).read_text().replace(f"{Path.cwd()}/", ""))
    expected = {"answers": answers("run", kind), "resumed": run("resume=run", "trainer.max_epochs=5")["val_loss"]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_own_module(folder):
    module = fit_own_module(toys.L.callbacks.ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1))
    checkpoint = torch.load("saved/epoch=1.ckpt")
    checkpoint["callbacks"] = {k: v for k, v in checkpoint["callbacks"].items() if "ModelCheckpoint" not in k}  # paths
    folder.mkdir()
    torch.save(checkpoint, folder / "epoch=1.ckpt")
    (folder / "expected.json").write_text(json.dumps({"val_losses": module.val_losses}) + "\n")


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    for kind in [*RUNS, "own-module"]:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            folder = root / f"format-{FORMAT_VERSION}-{kind}"
            write_run(kind, folder) if kind in RUNS else write_own_module(folder)
