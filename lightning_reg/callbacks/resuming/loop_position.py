"""Putting Lightning's fit loop back exactly where a checkpoint left it.

Left alone, a resumed loop skips a validation that was due, skips the end of the epoch, or builds the next
epoch's iterator before the random state is back.
"""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_reg.engine import internals


@dataclass
class LoopPosition:
    """Follows the loop through the hooks, which say more than its counters do."""

    epoch: int = 0
    batches_done: int = 0
    # Whether the validation that may follow the latest batch is behind us.
    validated: bool = True
    # Whether the epoch's last batch and its end hooks are both behind us.
    epoch_ended: bool = True
    # Lightning steps plateau schedulers after it has saved the end of an epoch.
    plateau_step_due: bool = False

    def rewrite_counters(self, loop_state: dict[str, Any]) -> None:
        """Make a checkpoint's counters say "between two batches" or "between two epochs", and nothing else."""
        done = self.epoch
        for tracker in loop_state["epoch_progress"].values():
            under_way = 0 if self.epoch_ended else 1
            tracker.update(ready=done + under_way, started=done + under_way, processed=done, completed=done)
        batches = loop_state["epoch_loop.batch_progress"]
        earlier = batches["total"]["ready"] - batches["current"]["ready"]
        if not self.epoch_ended:
            batches["current"] = dict.fromkeys(batches["current"], self.batches_done)
        batches["total"] = dict.fromkeys(batches["total"], earlier + batches["current"]["ready"])
        validation = loop_state["epoch_loop.val_loop.batch_progress"]
        for name in ("current", "total"):
            validation[name] = dict.fromkeys(validation[name], 0)

    def reenter(self, trainer: Trainer) -> None:
        """Finish the job in `on_train_start`, once the loop has read its counters."""
        if self.epoch_ended:
            internals.reenter_between_epochs(trainer, self.plateau_step_due)
        else:
            # Our loaders move the counters when the batch size has changed.
            done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
            if done != self.batches_done and done < trainer.num_training_batches:
                self.validated = True  # one that was due went by the earlier count
            self.batches_done = done
            internals.reenter_in_an_epoch(trainer, self.batches_done, self.validated)
