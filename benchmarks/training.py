"""Training throughput on 32 px images: our full stack, the stock stack, and no regulariser.

Start-up is left out: the clock runs from the second epoch.
"""

from functools import partial

import lightning as L
import numpy as np
import torch

from benchmarks.harness import parser_for
from benchmarks.stacks import CLASSES, Pictures, fit_ours, fit_stock, fit_unregularised
from benchmarks.timing import Timing, markdown_table, now, ratio_and_range
from lightning_reg.studies.trial import quiet

STACKS = {
    "Ours": fit_ours,
    "Stock": partial(fit_stock, tuned=False),
    "Stock, tuned": partial(fit_stock, tuned=True),
    "No regulariser": fit_unregularised,
}


class Clock(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.start = now()

    def on_train_end(self, trainer, module):
        self.epoch_seconds = (now() - self.start) / (trainer.current_epoch - 1)


def epoch_seconds(fit, pictures, device):
    clock = Clock()
    with quiet():
        fit(pictures, pictures, device, [clock], max_epochs=3, limit_val_batches=0)
    return clock.epoch_seconds


if __name__ == "__main__":
    device = parser_for(__doc__).parse_args().device
    count = 2560 if device == "cpu" else 25_600
    noise = Pictures(
        np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8), torch.arange(count) % CLASSES
    )
    turns = [{name: epoch_seconds(fit, noise, device) for name, fit in STACKS.items()} for _ in range(5)]
    times = {name: Timing(tuple(turn[name] for turn in turns)) for name in STACKS}
    rows = ([name, f"{count / own.median:,.0f}", ratio_and_range(own, times["Ours"])] for name, own in times.items())
    print(markdown_table(["Stack", "Images/s", "Ours against it"], rows))
