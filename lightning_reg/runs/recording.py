"""Following a run: its history, which weights it delivers, and its two checkpoints."""

import math
import signal
import time
from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_reg.callbacks.monitoring.overfit_monitor import OverfitMonitor
from lightning_reg.core.cluster import Job, Preempted, in_job, preempt, time_warning
from lightning_reg.core.folder import RunFolder, write_rows
from lightning_reg.engine.internals import epoch_is_complete, weights_only_checkpoint
from lightning_reg.engine.keeper import Keeper
from lightning_reg.engine.loading import plain_data_only
from lightning_reg.engine.run_state import callbacks_of

_NOT_IN_HISTORY = ("train_loss_step",)
_FROM_VALIDATION = ("val_", "clean_train_", "gap_", "weight_")
# Saving takes at most about this share of a run, however short its epochs are.
_SAVING_SHARE = 0.02
_SECONDS_BETWEEN_SAVES_IN_AN_EPOCH = 300
_BATCHES_BETWEEN_CLOCK_READINGS = 100  # the processes have to agree on each, which makes them wait


class History(Checkpoint):
    """Keeps a row of figures for each validation and epoch, stops a diverged run, and sums up the fit.

    As a `Checkpoint` it runs after all other callbacks.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self.outcome: dict[str, Any] = {}
        self.diverged = False
        self._seconds_before = 0.0
        self._latest: dict[str, Any] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()
        self._keeper = callbacks_of(trainer, Keeper)[0]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record(trainer, validated=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record(trainer, validated=False)

    def _record(self, trainer: Trainer, validated: bool) -> None:
        if not self.rows or self.rows[-1]["step"] != trainer.global_step:
            self.rows.append({"epoch": trainer.current_epoch, "step": trainer.global_step})
        row = self.rows[-1]
        for name, value in trainer.callback_metrics.items():  # the others are left over from earlier
            if name.startswith(_FROM_VALIDATION) == validated and name not in _NOT_IN_HISTORY:
                row[name] = float(value)
        if not all(math.isfinite(row.get(name, 0)) for name in ("train_loss", "val_loss")):
            self.diverged = trainer.should_stop = True
        self._latest = {
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "source": self._keeper.owner.source,
        }

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sum_up(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.outcome:  # a resumed run that had nothing left to do
            self._sum_up(trainer)

    def _sum_up(self, trainer: Trainer) -> None:
        stopper = self._keeper.restorer
        best = stopper and stopper.best
        chosen = asdict(best) if best else self._latest
        reason = stopper.stopping_reason.name if stopper else None
        self.outcome = {
            "best_epoch": chosen["epoch"],
            "best_step": chosen["step"],
            "weights": chosen["source"],
            "chosen_by": stopper.monitor if best and stopper else None,
            "epochs": self._latest["epoch"] + 1,
            "stopped_early": reason not in (None, "NOT_STOPPED") and not self.diverged and not self._used_up(trainer),
            "out_of_patience": reason == "PATIENCE_EXHAUSTED",
            "diverged": self.diverged,
            "fit_seconds": self._seconds(),
        }
        for monitor in callbacks_of(trainer, OverfitMonitor):
            self.outcome |= monitor.scores
            if monitor.advice:
                self.outcome |= {"verdict": monitor.advice.verdict, "advice": str(monitor.advice)}

    def _used_up(self, trainer: Trainer) -> bool:
        return (
            0 < (trainer.max_epochs or 0) <= self._latest["epoch"] + 1 or 0 < trainer.max_steps <= trainer.global_step
        )

    def _seconds(self) -> float:
        return self._seconds_before + time.perf_counter() - self._started

    @property
    def state_key(self) -> str:
        return "History"

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "seconds": self._seconds(), "latest": self._latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows, self._seconds_before, self._latest = (state_dict[key] for key in ("rows", "seconds", "latest"))


class RunRecorder(History):
    """Also writes `metrics.csv`, `last.ckpt` for resuming, and `best.ckpt` with the weights to deliver."""

    folder: RunFolder  # only the first process writes, so the others need not know it
    job: Job | None = None
    _is_training = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if self.job and trainer.is_global_zero:  # not sooner: the others look for an earlier attempt's mark too
            self.job.mark(self.folder.path)

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.load_checkpoint = plain_data_only()(trainer.strategy.load_checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at, self._save_seconds, self._is_training = time.perf_counter(), 0.0, True
        time_warning.heed(self._keeper.signals.hold)
        if in_job() and trainer.world_size > 1:  # Lightning would stop each process at a step of its own
            self._keeper.signals.hold(signal.SIGTERM, preempt)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx and batch_idx % _BATCHES_BETWEEN_CLOCK_READINGS == 0:
            overdue = time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_SAVES_IN_AN_EPOCH
            if trainer.strategy.broadcast(overdue and bool(outputs["loss"].isfinite())):
                self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        best = self._keeper.restorer and self._keeper.restorer.best
        if best and best.step == trainer.global_step and not trainer.sanity_checking:
            self._save_best(trainer, best.epoch, best.step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        is_final = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        is_final = is_final or not epoch_is_complete(trainer) or 0 < trainer.max_steps <= trainer.global_step
        affordable = self._save_seconds <= _SAVING_SHARE * (time.perf_counter() - self._saved_at)
        if not self.diverged and (is_final or trainer.strategy.broadcast(affordable)):
            self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Only these are raised between two steps, and only the first by all processes at the same one.
        kinds = (Preempted, SIGTERMException) if trainer.world_size == 1 else Preempted
        if isinstance(exception, kinds) and self._is_training and not self.diverged:
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        started = time.perf_counter()
        if not self._keeper.restorer:
            self._save_best(trainer, trainer.current_epoch, trainer.global_step)
        trainer.save_checkpoint(self.folder.last, weights_only=False)
        self._write_rows(trainer)
        self._saved_at = time.perf_counter()
        self._save_seconds = self._saved_at - started

    def _save_best(self, trainer: Trainer, epoch: int, step: int) -> None:
        with self._keeper.saving():
            checkpoint = weights_only_checkpoint(trainer) | {"epoch": epoch, "global_step": step}
            trainer.strategy.save_checkpoint(checkpoint, self.folder.best)

    def _write_rows(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and self.rows:
            written = write_rows(self.folder.metrics, self.rows)
            if written != self.folder.latest_metrics():
                self.folder.update_manifest(metrics=written.name)

    def _sum_up(self, trainer: Trainer) -> None:
        self._is_training = False
        super()._sum_up(trainer)
        if self.outcome["chosen_by"] or not self.diverged:
            self._save_best(trainer, self.outcome["best_epoch"], self.outcome["best_step"])
        self._write_rows(trainer)
        if trainer.is_global_zero:  # through a file, because callbacks do not come back from spawned processes
            self.folder.update_manifest(outcome=self.folder.manifest().get("outcome", {}) | self.outcome)
