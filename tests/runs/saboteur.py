"""A callback that makes a real fault happen at one step, when the environment asks for it."""

import multiprocessing
import os
import resource
import signal

import lightning as L
import torch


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
