"""A callback that makes a real fault happen at one step, when the environment asks for it."""

import multiprocessing
import os
import resource
import signal
import subprocess
import time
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


class Scheduler(L.Callback):
    """Sends SIGNAL=NAME@HOOK@STEP to one process and its workers, as SLURM would at any moment."""

    def _send(self, hook, trainer):
        name, _, moment = os.environ.get("SIGNAL", "").partition("@")
        if moment == f"{hook}@{trainer.global_step}" and trainer.global_rank == trainer.world_size - 1:
            del os.environ["SIGNAL"]
            receivers = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            subprocess.run(["sh", "-c", f"kill -{name} {' '.join(map(str, receivers))}"], check=True)
            time.sleep(0.3)  # for a worker to die

    def setup(self, trainer, *more, **stage):
        self._send("setup", trainer)

    def on_before_backward(self, trainer, *more):
        self._send("step", trainer)

    def on_validation_batch_start(self, trainer, *more):
        self._send("validation", trainer)

    def on_train_end(self, trainer, *more):
        self._send("end", trainer)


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
