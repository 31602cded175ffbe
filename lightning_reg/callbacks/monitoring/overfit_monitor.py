"""The true gap between training and validation."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import rank_zero_info

from lightning_reg.callbacks.base import Regularizer, warn
from lightning_reg.callbacks.monitoring.answers import AnswerRecorder
from lightning_reg.callbacks.monitoring.clean_sample import CleanSample
from lightning_reg.callbacks.monitoring.clean_scoring import score_batches
from lightning_reg.core.arguments import PositiveCount, checked
from lightning_reg.core.errors import InputError
from lightning_reg.diagnostics.advice import Advice, advise
from lightning_reg.diagnostics.capacity import norm_and_sparsity
from lightning_reg.engine.batches import batch_size_of
from lightning_reg.engine.first_step import is_compiled
from lightning_reg.engine.randomness import borrowed_randomness
from lightning_reg.engine.rehearsal import rehearsal

Scores = dict[str, float]

# Scoring a sample costs up to half as much as training on one, so this keeps the monitor under 3% of a run.
_SCORED_PER_TRAINED = 0.03


class OverfitMonitor(Regularizer):
    """Scores a fixed, clean sample of the training data on the weights being validated, and ends with advice.

    It logs `clean_train_*` for each `val_*` figure, `gap_loss`, `gap_acc`, `weight_norm` and `weight_sparsity`,
    and `val_ece` for a classifier that does not log it. Training is not changed by a bit.

    Args:
        monitor: The validation loss, as the module logs it.
        samples: The size of the sample.
        every_n_checks: Score it at every n-th validation. By default as often as fits into 3% of the run.
        clean_loader: Training data without augmentation. Our DataModules have their own. Otherwise the sample
            comes from the training loader's dataset.

    Attributes:
        advice: After the fit, the verdict on the delivered weights.
        scores: The figures logged last; after the fit, those of the delivered weights.
    """

    order = 0  # ahead of the callbacks that change the batch

    @checked
    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        samples: PositiveCount = 512,
        every_n_checks: PositiveCount | None = None,
        clean_loader: Any = None,
    ) -> None:
        self.monitor, self.samples = monitor, samples
        self.every_n_checks, self.clean_loader = every_n_checks, clean_loader
        self.reset()

    def reset(self) -> None:
        self.advice: Advice | None = None
        self.scores: Scores = {}
        self._checks: dict[int, Scores] = {}  # the validation figures, by step
        self._batches_since_scoring = self._val_count = 0
        self._recorder: AnswerRecorder | None = None

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Any) -> None:
        if not trainer.enable_validation:
            raise InputError("OverfitMonitor compares training with validation, and this fit has no validation.")

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with borrowed_randomness(pl_module.device):
            self._sample = CleanSample(trainer, self.samples, self.clean_loader)

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self._sample.offer(batch)
        self._batches_since_scoring += 1

    def _is_due(self) -> bool:
        if self.every_n_checks:
            return len(self._checks) % self.every_n_checks == 0
        return not self._checks or self._batches_since_scoring * _SCORED_PER_TRAINED >= len(self._sample.batches)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _is_checking(trainer):
            return
        for name in self.scores:  # they describe earlier weights
            trainer.callback_metrics.pop(name, None)
        self.scores, self._val_count = {}, 0
        if self._is_due() and not _is_ours(pl_module) and not is_compiled(pl_module):
            self._recorder = AnswerRecorder(pl_module)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if _is_checking(trainer):
            self._val_count += batch_size_of(batch) * trainer.world_size
        if self._recorder:
            self._recorder.end_batch(batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        calibration_error = self._stop_recording()
        if not _is_checking(trainer):
            return
        logged = trainer.callback_metrics
        val = self._by_short_name({name: float(value) for name, value in logged.items()})
        if self._is_due() and self._sample.batches:
            self._batches_since_scoring = 0
            own = {} if calibration_error is None or "ece" in val else {"val_ece": calibration_error}
            self._publish(trainer, own | self._measure(trainer, pl_module, val))
        self._checks[trainer.global_step] = val

    def _measure(self, trainer: Trainer, pl_module: Any, val: Scores) -> Scores:
        clean = self._clean_scores(trainer, pl_module)
        self.keeper.owner.weights.reshard()
        scores = {f"clean_train_{name}": value for name, value in clean.items()}
        scores["weight_norm"], scores["weight_sparsity"] = norm_and_sparsity(pl_module)
        signs = {"loss": 1, "acc": -1}  # a positive gap means that validation is worse
        return scores | {f"gap_{k}": sign * (val[k] - clean[k]) for k, sign in signs.items() if k in val and k in clean}

    def _clean_scores(self, trainer: Trainer, pl_module: Any) -> Scores:
        batches = self._sample.ready(trainer)
        if _is_ours(pl_module):
            with rehearsal(pl_module, RunningStage.VALIDATING), trainer.precision_plugin.val_step_context():
                return pl_module.score(pl_module.outputs(batches), across_processes=trainer.world_size > 1)
        weights = self.keeper.owner.weights
        buffers = weights.copy_buffers()
        try:
            clean = self._by_short_name(score_batches(trainer, pl_module, batches))
        except Exception as error:  # an observer must not end the run
            self._give_up(
                trainer, f"`validation_step` failed on a training batch with {error!r}. Give it a `clean_loader`"
            )
            return {}
        finally:
            weights.write(buffers)
        if "loss" not in clean and "acc" not in clean:
            self._give_up(trainer, f"`validation_step` logs neither {self.monitor!r} nor an accuracy. Log one there")
        return clean

    def _give_up(self, trainer: Trainer, reason: str) -> None:
        self._sample.discard()
        warn(trainer, f"OverfitMonitor cannot measure the gap: {reason}, or remove it.")

    def _publish(self, trainer: Trainer, scores: Scores) -> None:
        self.scores = scores
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in scores.items()})
        for logger in trainer.loggers:
            logger.log_metrics(scores, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _by_short_name(self, logged: Scores) -> Scores:
        """Keep the validation figures, with "loss" for the monitor and "acc" for "val_acc" or "val/accuracy"."""
        short = {n[4:].replace("accuracy", "acc"): v for n, v in logged.items() if n.startswith(("val_", "val/"))}
        return short | ({"loss": logged[self.monitor]} if self.monitor in logged else {})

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
        if targets is None:
            return 1.0 if by_accuracy else first_loss
        shares = targets.unique(return_counts=True)[1] / len(targets)
        if by_accuracy:
            return float(1 - shares.max())
        if not targets.is_floating_point():
            return float(-(shares * shares.log()).sum())
        if _is_ours(pl_module):
            return pl_module.score([(targets.mean().expand_as(targets), targets)])["loss"]
        return max(first_loss, float(targets.var()))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop_recording()

    def _stop_recording(self) -> float | None:
        recorder, self._recorder = self._recorder, None
        return recorder.close() if recorder else None

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("scores", "_checks", "_batches_since_scoring", "_val_count")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


def _is_checking(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _is_ours(pl_module: LightningModule) -> bool:
    return any(kind.__module__ == "lightning_reg.modules.base" for kind in type(pl_module).__mro__)
