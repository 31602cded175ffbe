"""The true gap between training and validation."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_reg.callbacks.monitoring.clean_sample import CleanSample
from lightning_reg.callbacks.monitoring.clean_scoring import (
    ValidationLoss,
    score_by_training_step,
    score_by_validation_step,
)
from lightning_reg.callbacks.monitoring.validation_watch import ValidationWatch
from lightning_reg.core.arguments import PositiveCount, checked
from lightning_reg.core.errors import InputError
from lightning_reg.core.metric_names import as_logged, validation_figure
from lightning_reg.core.task import TaskModule
from lightning_reg.diagnostics.advice import Advice, advise
from lightning_reg.diagnostics.capacity import norm_and_sparsity
from lightning_reg.engine import internals
from lightning_reg.engine.batches import batch_size_of
from lightning_reg.engine.loaders import dataset_generators
from lightning_reg.engine.randomness import borrowed_randomness
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.run_state import is_checking, warn

Scores = dict[str, float]

# Scoring a sample costs up to half as much as training on one, so this keeps the monitor under 3% of a run.
_SCORED_PER_TRAINED = 0.03
_OWN_ECE = "ece of the monitor"


class OverfitMonitor(Regularizer):
    """Scores a fixed, clean sample of the training data on the weights being validated, and ends with advice.

    It logs `clean_train_*`, `gap_loss`, `gap_acc`, `weight_norm` and `weight_sparsity`, and `val_ece` for a
    classifier that does not log it. Training is not changed by a bit.

    Args:
        monitor: The validation loss, as the module logs it.
        samples: The size of the sample.
        every_n_checks: Score it at every n-th validation. By default as often as fits into 3% of the run.
        clean_loader: Training data without augmentation. Our DataModules have their own. Otherwise the sample
            comes from the training loader's dataset.
        step: The module's method that scores the sample, in evaluation mode. "validation_step" gives every figure
            that it logs. "training_step" gives the loss and the accuracy, and suits a validation that writes files.
        optional: Do nothing where the gap cannot be measured, as in a fit without validation.

    Attributes:
        advice: After the fit, the verdict on the delivered weights.
        scores: The figures logged last; after the fit, those of the delivered weights.
    """

    @checked
    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        samples: PositiveCount = 512,
        every_n_checks: PositiveCount | None = None,
        clean_loader: Any = None,
        step: Literal["validation_step", "training_step"] = "validation_step",
        optional: bool = False,
    ) -> None:
        self.monitor, self.samples, self.step, self.optional = monitor, samples, step, optional
        self.every_n_checks, self.clean_loader = every_n_checks, clean_loader
        self.reset()

    def reset(self) -> None:
        self.advice: Advice | None = None
        self.scores: Scores = {}
        self._checks: dict[int, Scores] = {}  # the validation figures, by step
        self._batches_since_scoring = self._val_count = 0
        self._watches: dict[int, ValidationWatch] = {}  # by loader
        self._validation_loss: ValidationLoss | None = None

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Any) -> None:
        if not trainer.enable_validation and not self.optional:
            raise InputError("OverfitMonitor compares training with validation, and this fit has no validation.")
        overrides.callback(self._stop_watching)

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        takes_iterator = is_param_in_hook_signature(pl_module.training_step, "dataloader_iter", explicit=True)
        can_measure = trainer.enable_validation and not (takes_iterator and self.step == "training_step")
        with borrowed_randomness(pl_module.device, dataset_generators(trainer)):
            self._sample = CleanSample(trainer, self.samples, self.clean_loader if can_measure else ())
        if not can_measure:
            self._sample.discard()
        if can_measure and not isinstance(pl_module, TaskModule):
            self.keeper.owner.watches_writes = True  # to put back what the module's step writes by hand

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._sample.offer(batch)
        self._batches_since_scoring += 1

    def _is_due(self) -> bool:
        if self.every_n_checks:
            return len(self._checks) % self.every_n_checks == 0
        return not self._checks or self._batches_since_scoring * _SCORED_PER_TRAINED >= len(self._sample.batches)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_checking(trainer):
            return
        for name in self.scores:  # they describe earlier weights
            trainer.callback_metrics.pop(name, None)
        self.scores, self._val_count = {}, 0

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not is_checking(trainer):
            return
        self._val_count += batch_size_of(batch) * trainer.world_size
        if isinstance(pl_module, TaskModule):
            return
        if dataloader_idx not in self._watches:
            finds_loss = self.step == "training_step" and self._validation_loss is None
            self._watches[dataloader_idx] = ValidationWatch(self.keeper, self.monitor if finds_loss else None)
        self._watches[dataloader_idx].start_batch(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx in self._watches:
            self._watches[dataloader_idx].end_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_checking(trainer):
            return
        watch = self._monitored_watch(trainer)
        val = self._validation_figures(trainer, watch)
        if watch and self.step == "training_step" and self._validation_loss is None and self._sample.batches:
            self._validation_loss = watch.validation_loss(val.get("loss", math.nan))
        if self._is_due() and self._sample.batches:
            self._batches_since_scoring = 0
            self._publish(trainer, self._measure(trainer, pl_module, val))
        self._checks[trainer.global_step] = val

    def _monitored_watch(self, trainer: Trainer) -> ValidationWatch | None:
        watches, self._watches = self._watches, {}
        loader = internals.loader_that_logs(trainer, as_logged(self.monitor, trainer.callback_metrics))
        watch = next(iter(watches.values())) if len(watches) == 1 else watches.get(-1 if loader is None else loader)
        if watch:
            self._val_count = watch.count * trainer.world_size
        return watch

    def _validation_figures(self, trainer: Trainer, watch: ValidationWatch | None) -> Scores:
        logged = trainer.callback_metrics
        names = (name for name in logged if validation_figure(name) or name == self.monitor)
        val = self._by_short_name({name: float(logged[name]) for name in names})
        seen = watch.answers.figures(trainer) if watch else {}
        if seen and "ece" not in val:
            val[_OWN_ECE] = seen["ece"]
        if self.step == "training_step" and not isinstance(trainer.lightning_module, TaskModule):
            val.pop("acc", None)  # the module's own may be defined otherwise than the sample's
            if seen:
                val["acc"] = seen["acc"]
        return val

    def _measure(self, trainer: Trainer, pl_module: Any, val: Scores) -> Scores:
        clean = self._clean_scores(trainer, pl_module)
        self.keeper.owner.weights.reshard()
        scores = {f"clean_train_{name}": value for name, value in clean.items()}
        scores["weight_norm"], scores["weight_sparsity"] = norm_and_sparsity(pl_module)
        if _OWN_ECE in val:
            scores["val_ece"] = val[_OWN_ECE]
        signs = {"loss": 1, "acc": -1}  # a positive gap means that validation is worse
        return scores | {f"gap_{k}": sign * (val[k] - clean[k]) for k, sign in signs.items() if k in val and k in clean}

    def _clean_scores(self, trainer: Trainer, pl_module: Any) -> Scores:
        batches = self._sample.ready(trainer)
        if isinstance(pl_module, TaskModule):
            with self.keeper.owner.rehearsal("validate"), trainer.precision_plugin.val_step_context():
                return pl_module.score(pl_module.outputs(batches), across_processes=trainer.world_size > 1)
        try:
            if self.step == "training_step":
                clean = score_by_training_step(self.keeper, batches, self._validation_loss or ValidationLoss())
            else:
                clean = self._by_short_name(score_by_validation_step(self.keeper, batches))
        except Exception as error:  # an observer must not end the run
            self._give_up(trainer, f"`{self.step}` failed on a clean training batch with {error!r}")
            return {}
        if "loss" not in clean and "acc" not in clean:
            self._give_up(
                trainer, f"`{self.step}` gives neither an accuracy, nor a loss defined as {self.monitor!r} is"
            )
        return clean

    def _give_up(self, trainer: Trainer, reason: str) -> None:
        self._sample.discard()
        message = f"OverfitMonitor cannot measure the gap: {reason}."
        if self.optional:
            rank_zero_info(message)
        else:
            warn(trainer, f"{message} Give it a `clean_loader` or another `step`, or remove it.")

    def _publish(self, trainer: Trainer, scores: Scores) -> None:
        self.scores = scores
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in scores.items()})
        internals.log_now(trainer, scores)

    def _by_short_name(self, logged: Scores) -> Scores:
        """Keep the validation figures, with "loss" for the monitor and "acc" for "val_acc" or "val/accuracy"."""
        short = {figure: value for name, value in logged.items() if (figure := _short_name(name))}
        monitor = as_logged(self.monitor, logged)
        return short if monitor is None else short | {"loss": logged[monitor]}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._checks:
            return
        best = self.keeper.restorer and self.keeper.restorer.best
        val = self._checks.get(best.step if best else -1) or self._checks[max(self._checks)]
        if self._sample.batches:
            self.scores |= self._measure(trainer, pl_module, val)
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self.scores.items()})
        train = {name.removeprefix("clean_train_"): value for name, value in self.scores.items()}
        by_accuracy = "acc" in train and "acc" in val
        judged = "acc" if by_accuracy else "loss"
        if math.isfinite(train.get(judged, math.nan) + val.get(judged, math.nan)):
            losses = [check["loss"] for check in self._checks.values() if "loss" in check]
            trivial = self._trivial_error(pl_module, by_accuracy, losses[0] if losses else math.nan)
            self.advice = advise(train, val, losses, trivial, max(1, self._val_count))
            rank_zero_info(str(self.advice))

    def _trivial_error(self, pl_module: Any, by_accuracy: bool, first_loss: float) -> float:
        targets = self._sample.targets()
        if targets is None or not len(targets):
            return 1.0 if by_accuracy else first_loss
        shares = targets.unique(return_counts=True)[1] / len(targets)
        if by_accuracy:
            return float(1 - shares.max())
        if not targets.is_floating_point():
            return float(-(shares * shares.log()).sum())
        if isinstance(pl_module, TaskModule) and (loss := pl_module.task.trivial_loss(targets)) is not None:
            return loss
        return max(first_loss, float(targets.var()))

    def _stop_watching(self) -> None:
        while self._watches:
            self._watches.popitem()[1].stop()

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("scores", "_checks", "_batches_since_scoring", "_val_count")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


def _short_name(name: str) -> str | None:
    return name[4:].replace("accuracy", "acc") if name.startswith(("val_", "val/")) else validation_figure(name)
