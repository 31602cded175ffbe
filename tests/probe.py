"""A callback that watches whole training steps on a GPU, real or simulated, with the loading of their batches."""

import sys
from collections import Counter
from typing import ClassVar

import lightning as L
import torch
from torch.profiler import ProfilerActivity, profile

FIRST, LAST = 2, 4  # the batches at whose ends the watch starts and stops; the earlier ones do things once


class Simulated:
    def __init__(self, log):
        self.log, self.before = log, self._counts(log)

    @staticmethod
    def _counts(log):
        return Counter(kernels=log.ops.total(), uploads=log.uploads) + log.syncs

    def stop(self):
        return self._counts(self.log) - self.before


class Real:
    def __init__(self):
        torch.cuda.synchronize()
        self.profiler = profile(activities=[ProfilerActivity.CUDA])
        self.profiler.start()
        torch.cuda.set_sync_debug_mode("error")

    def stop(self):
        torch.cuda.set_sync_debug_mode("default")
        self.profiler.stop()
        names = [event.name for event in self.profiler.events() if event.device_type.name == "CUDA"]
        return Counter("uploads" if "HtoD" in name else "kernels" for name in names)


class Probe(L.Callback):
    """`counts` has the kernels and the uploads of a step, and on a simulated device each place that made it wait."""

    counts: ClassVar = {}
    _watch = None

    def on_train_start(self, trainer, module):
        self.counts.clear()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == FIRST:
            self._watch = Simulated(sys.modules["fake_cuda"].LOG) if "fake_cuda" in sys.modules else Real()
        elif batch_idx == LAST:
            self.counts.update({name: count / (LAST - FIRST) for name, count in self._stop().items()})

    def on_exception(self, *arguments):
        if self._watch:
            self._stop()

    def _stop(self):
        watch, self._watch = self._watch, None
        return watch.stop()
