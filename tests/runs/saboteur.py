"""A callback that makes a real fault happen at one step, when the environment asks for it."""

import multiprocessing
import os
import resource
import signal
from typing import ClassVar

import lightning as L
import torch


class Witness(L.Callback):
    """Notes each step's samples and learning rate."""

    steps: ClassVar = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append({"epoch": trainer.current_epoch, "y": self._y, "lr": optimizer.param_groups[0]["lr"]})

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self._y = batch[1].flatten().tolist()


class Saboteur(L.Callback):
    def on_train_batch_end(self, trainer, module, *batch):
        fault, _, step = os.environ.get("FAULT", "").partition("@")
        if not fault or trainer.global_step != int(step):
            return
        if fault == "worker":
            for worker in multiprocessing.active_children():
                worker.kill()
        elif fault == "rank":
            if trainer.global_rank == 1:
                os._exit(1)
        elif fault == "disk":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
        elif fault == "save":
            torch.save = lambda checkpoint, file: (
                file.write(b"half"),
                file.flush(),
                signal.raise_signal(signal.SIGKILL),
            )
        elif fault == "nan":
            module.model.head.weight.data.fill_(torch.nan)
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
            signal.raise_signal(getattr(signal, fault))
