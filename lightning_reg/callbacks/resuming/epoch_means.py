"""Carrying the means of an epoch, such as its training loss, over a resume. Lightning would start them afresh."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_reg.engine import internals

Sums = dict[str, tuple[Tensor, Tensor]]  # of each figure: its sum over the samples so far, and their number


class EpochMeans:
    """Lightning makes a figure's accumulator when it is first logged, so the stored sums have to wait for that."""

    def __init__(self, processes: Sequence[Sums] = ({},), rank: int = 0) -> None:
        self._processes = processes
        self._waiting = dict(processes[rank % len(processes)])

    def state(self, trainer: Trainer) -> Sums:
        means = internals.running_means(trainer)
        return {name: (m.value.cpu(), m.cumulated_batch_size.cpu()) for name, m in means.items()} | self._waiting

    def carry_on(self, trainer: Trainer) -> None:
        if not self._waiting:
            return
        for name, mean in internals.running_means(trainer).items():
            if name in self._waiting:
                total, count = self._waiting.pop(name)
                mean.value = mean.value + total.to(mean.value.device)
                mean.cumulated_batch_size = mean.cumulated_batch_size + count.to(mean.value.device)

    def end_epoch(self, trainer: Trainer) -> None:
        """Give the figures that no step has logged since the resume, as after a stop on an epoch's last batch."""
        for name in self._waiting:
            totals, counts = zip(*(sums[name] for sums in self._processes if name in sums), strict=True)
            if sum(counts):
                trainer.callback_metrics[name] = torch.stack(totals).sum(dim=0) / sum(counts)
        self._waiting = {}
