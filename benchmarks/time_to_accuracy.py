"""Wall time to the stock stack's best validation accuracy, on the same net and 3,800 CIFAR-10 images.

Each clock starts with the images in memory, and counts set-up and a validation after each epoch. Every stack plans
the same number of epochs at the same rate and decay. No test image is read.
"""

import math
import statistics
from functools import partial

import lightning as L
import numpy as np
import torch

import lightning_reg as reg
from benchmarks.harness import parser_for
from benchmarks.stacks import Pictures, fit_ours, fit_stock
from benchmarks.timing import markdown_table, now
from lightning_reg.studies.trial import quiet

STOCK = {"Stock": partial(fit_stock, tuned=False), "Stock, tuned": partial(fit_stock, tuned=True)}
OURS = {"Ours, Muon": partial(fit_ours, optimizer="muon"), "Ours, AdamW": fit_ours}


class Curve(L.Callback):
    def __init__(self):
        self.start, self.points = now(), []

    def on_validation_end(self, trainer, module):
        self.points.append((now() - self.start, round(float(trainer.callback_metrics["val_acc"]), 5)))

    @property
    def best(self):
        return max(accuracy for _, accuracy in self.points)

    def seconds_to(self, wanted):
        return next((seconds for seconds, accuracy in self.points if accuracy >= wanted), math.inf)


def pictures(path, seed):
    data = reg.ImageDataModule(path, name="cifar10", per_class=480, val_fraction=100 / 480, seed=seed)
    for split in ("train", "val"):
        rows = data.splits[split]
        pixels = np.ascontiguousarray(data.stages(split).load(rows).permute(0, 2, 3, 1).numpy())
        yield Pictures(pixels, torch.from_numpy(data.index.targets[rows]))


def race(path, seed, device, epochs):
    train, val = pictures(path, seed)
    curves = {}
    for name, fit in (STOCK | OURS).items():
        L.seed_everything(seed, verbose=False)
        curves[name] = Curve()
        with quiet():
            fit(train, val, device, [curves[name]], max_epochs=epochs)
    return curves


def share_of_time(ours, stock):
    share = ours.seconds_to(stock.best) / stock.seconds_to(stock.best)
    return f"{share:.2f}" if math.isfinite(share) else "not reached"


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("cifar10", help="a folder that holds it, as published or as class folders")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    races = [race(options.cifar10, seed, options.device, options.epochs) for seed in range(options.seeds)]
    rows = []
    for name in STOCK | OURS:
        best = [curves[name].best for curves in races]
        seconds = statistics.fmean(curves[name].seconds_to(curves[name].best) for curves in races)
        shares = [", ".join(share_of_time(c[name], c[stock]) for c in races) * (name in OURS) for stock in STOCK]
        rows.append(
            [name, f"{statistics.fmean(best):.1%} ±{100 * statistics.pstdev(best):.1f}", f"{seconds:.0f} s", *shares]
        )
    against = [f"Share of the time of {name.lower()}, by seed" for name in STOCK]
    print(markdown_table(["Stack", "Best validation accuracy", "Reached after", *against], rows))
