"""Every feature through each way in, on small and large generated inputs, to find where time is lost.

Callbacks are timed as whole fits of a plain module, validation and checkpoints included, against the same fit without
them. DataModules and commands are split into phases; all but the training steps is what there is to win.
"""

import json
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import lightning as L
import timm
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_reg as reg
from benchmarks.commands import timed, timed_python
from benchmarks.harness import parser_for, silent_trainer
from benchmarks.phases import PHASES, Phases
from benchmarks.recommended import Plain
from benchmarks.timing import compare, markdown_table, ratio_and_range
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import load_recipe
from lightning_reg.studies.trial import quiet
from tests import commands as files

CLASSES = 10
CALLBACKS = {
    "EarlyStopping": reg.EarlyStopping,
    "EMA": reg.EMA,
    "SWA": partial(reg.SWA, 0.5),
    "StochasticDepth": reg.StochasticDepth,
    "DropoutSchedule": partial(reg.DropoutSchedule, 0.1, "ramp_up"),
    "WeightPenalty, L1": partial(reg.WeightPenalty, l1=1e-5),
    "WeightPenalty, L2": partial(reg.WeightPenalty, l2=1e-4),
    "MaxNorm": partial(reg.MaxNorm, 3),
    "SpectralNorm": reg.SpectralNorm,
    "Mix": partial(reg.Mix, CLASSES),
    "LabelSmoothing": partial(reg.LabelSmoothing, CLASSES),
    "ProgressiveResizing": reg.ProgressiveResizing,
    "GhostBatchNorm": partial(reg.GhostBatchNorm, 16),
    "SAM": reg.SAM,
    "ExactResume": reg.ExactResume,
    "OverfitMonitor": reg.OverfitMonitor,
    "recommended": partial(reg.recommended, CLASSES),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.drop_path = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()), nn.Identity()

    def forward(self, x):
        return x + self.drop_path(self.branch(x))


def perceptron():
    return nn.Sequential(nn.Linear(100, 256), Block(), Block(), Block(), nn.Dropout(0.05), nn.Linear(256, CLASSES))


# A net, the shape of a sample, and the batches of 48 in each of 3 epochs.
NETS = {
    "Perceptron": (perceptron, (100,), 100),
    "ResNet-10, 48 px": (partial(timm.create_model, "resnet10t", num_classes=CLASSES), (3, 48, 48), 12),
}


def callbacks(options):
    columns = []
    for make, shape, count in NETS.values():
        batches = [[torch.randn(48, *shape), torch.randint(CLASSES, (48,))] for _ in range(count)]

        def fit(callback=list, make=make, batches=batches):
            stack = [*made] if isinstance(made := callback(), list) else [made]
            saver = L.pytorch.callbacks.ModelCheckpoint(tempfile.mkdtemp(dir="."), monitor="val_loss")
            trainer = silent_trainer(options.device, max_epochs=3, callbacks=[*stack, saver], enable_checkpointing=True)
            loaders = (DataLoader(part, None, collate_fn=list) for part in (batches, batches[: len(batches) // 10 + 1]))
            trainer.fit(Plain(make(), 1e-3), *loaders)

        with quiet():
            calls = {"bare": fit} | {name: partial(fit, callback) for name, callback in CALLBACKS.items()}
            if len(shape) < 3:
                del calls["ProgressiveResizing"]
            times = compare(calls, repeats=3, warm_up=["recommended", "Mix"])
        columns.append([ratio_and_range(times[name], times["bare"]) if name in times else "" for name in CALLBACKS])
    return markdown_table(["Time against the bare fit", *NETS], zip(CALLBACKS, *columns, strict=True))


def inputs():
    """Yield a label, a bundled recipe, and the overrides that give it generated data."""
    for size, scale in (("small", 1), ("large", 20)):
        photos = files.image_folder(f"photos-{size}", count=100 * scale, size=(120, 160), suffix="jpg")
        table, text = files.table_file(f"table-{size}.csv", 5000 * scale), files.text_file(f"{size}.csv", 2000 * scale)
        for recipe, overrides in {
            "image": [f"data.path={photos}"],
            "audio": [f"data.path={files.audio_folder(f'clips-{size}', 100 * scale)}"],
            "text": [f"data.path={text}"],
            "tabular": [f"data.path={table}", "data.target=kind", "data.drop=y"],
            "language-model": [f"data.path={text}"],
        }.items():
            yield f"`{recipe}`, {size}", recipe, [*overrides, f"trainer.max_epochs={10 if scale == 1 else 1}"]


def phase_row(label, seconds):
    return [
        label,
        *(f"{seconds.get(phase, 0):.2f}" for phase in PHASES),
        f"{seconds['Steps'] / sum(seconds.values()):.0%}",
    ]


def data_modules(options):
    rows = []
    for label, recipe, overrides in inputs():
        phases = Phases()
        with quiet():
            parts = build(load_recipe(recipe, overrides))
            stack = [phases, *reg.recommended(), L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")]
            epochs = parts.recipe.get("trainer.max_epochs")
            trainer = silent_trainer(options.device, max_epochs=epochs, callbacks=stack, enable_checkpointing=True)
            trainer.fit(parts.module, parts.data)
            trainer.test(parts.module, parts.data, verbose=False)
        rows.append(phase_row(label, phases.finish()))
    return markdown_table(["Your Trainer, in seconds", *PHASES, "In steps"], rows)


def commands(options):
    floor = min(timed_python("-c", "import lightning")[0] for _ in range(3))
    rows, later = [], []
    for number, (label, recipe, overrides) in enumerate(inputs()):
        probe = ["regularize.phases.class_path=benchmarks.phases.Phases", f"trainer.accelerator={options.device}"]
        total, _ = timed("run", recipe, *overrides, *probe, f"out=run{number}", PHASES_SINCE=str(time.time()))
        seconds = json.loads(Path("phases.json").read_text())
        rows.append(phase_row(label, seconds | {"Finish": total - sum(seconds.values())}))
        if recipe != "language-model" and label.endswith("large"):
            source = overrides[0].removeprefix("data.path=")
            predicting = timed("predict", f"run{number}", source, "--out", "p.csv", "--device", options.device)[0]
            later.append([label, f"{predicting:.2f}", f"{timed('export', f'run{number}')[0]:.2f}"])
    tables = (
        markdown_table(["`run`, in seconds", *PHASES, "In steps"], rows),
        markdown_table(["", "`predict`", "`export`"], later),
    )
    return "\n\n".join([*tables, f"Starting Python, importing Lightning and leaving take {floor:.2f} s."])


if __name__ == "__main__":
    parts = {function.__name__: function for function in (callbacks, data_modules, commands)}
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; default: all")
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            print(parts[name](options), end="\n\n", flush=True)
