"""One progress bar for the whole run. Lightning's starts afresh each epoch, which says little of short ones."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_reg.core.progress import progress_bar
from lightning_reg.engine.run_state import scheduled_step, total_steps


class RunProgress(ProgressBar):
    _bar: Any = None
    _enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total, self._is_resuming = total_steps(trainer), trainer.global_step > 0
        self._bar = progress_bar(
            total=None if math.isinf(total) else total,
            initial=trainer.global_step,
            unit="step",
            disable=not self._enabled,
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._is_resuming and self._bar.total:  # the earlier steps may have had another size
            self._is_resuming = False
            self._bar.total = total_steps(trainer) + trainer.global_step - scheduled_step(trainer, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, *batch: Any) -> None:
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.set_description(f"Epoch {trainer.current_epoch}", refresh=False)
        self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_train_end(self, *args: Any) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()
