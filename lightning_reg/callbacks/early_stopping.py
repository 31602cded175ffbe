"""Early stopping that gives back the best weights."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason as Reason
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_reg.callbacks.base import Regularizer, callbacks_of, epoch_is_complete, is_dev_run
from lightning_reg.core.arguments import Count, NonNegative, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.diagnostics.advice import higher_is_better
from lightning_reg.nn.weights import Weights


@dataclass(frozen=True)
class Best:
    """The best score so far, and where it came from. `source` is "live", "EMA" or "SWA"."""

    score: float
    epoch: int
    step: int
    source: str


class EarlyStopping(Regularizer, callbacks.EarlyStopping):
    """Lightning's `EarlyStopping`, which also leaves the best scored weights in the module, however the run ends.

    Every strict improvement is kept; `min_delta` governs patience alone. The other arguments are Lightning's.

    Attributes:
        best: The score, epoch and step of the weights that are restored, or None before the first finite score.
    """

    unique = False

    @checked
    def __init__(
        self,
        monitor: str = "val_loss",
        patience: Count = 5,
        mode: Literal["min", "max"] = "min",
        min_delta: NonNegative = 0.0,
        restore_best: bool = True,
        *,
        verbose: bool = False,
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        if restore_best and mode == "min" and higher_is_better(monitor):
            raise ArgumentError(
                "mode", f"is 'min', which would restore the weights with the worst {monitor}. Set it to 'max'."
            )
        super().__init__(
            monitor,
            min_delta=min_delta,
            patience=patience,
            verbose=verbose,
            mode=mode,
            strict=strict,
            check_finite=check_finite,
            stopping_threshold=stopping_threshold,
            divergence_threshold=divergence_threshold,
            check_on_train_epoch_end=check_on_train_epoch_end,
            log_rank_zero_only=log_rank_zero_only,
        )
        self.restore_best = self.touches_weights = restore_best
        self.reset()

    def reset(self) -> None:
        # A callback that is used again must not hand one model's weights to the next.
        self.best: Best | None = None
        self.best_score = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self.wait_count = 0
        self._clear_stop()
        self._weights: Weights | None = None
        self._stored: Weights | None = None
        self._last_score = math.nan
        self._validated_at = -1
        self._said_waiting = False

    def _clear_stop(self) -> None:
        self.stopped_epoch = 0
        self.stopping_reason = Reason.NOT_STOPPED
        self.stopping_reason_message = None

    def best_weights(self) -> Weights | None:
        return self._weights if self._stored is None else self.keeper.owner.weights.scatter(self._stored)

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stop_still_holds():
            trainer.should_stop = True
        else:
            self._clear_stop()

    def _stop_still_holds(self) -> bool:
        """Whether a resumed run would have stopped under the settings given now."""
        last = torch.tensor(self._last_score)
        match self.stopping_reason:
            case Reason.PATIENCE_EXHAUSTED:
                return self.wait_count >= self.patience
            case Reason.NON_FINITE_METRIC:
                return self.check_finite
            case Reason.STOPPING_THRESHOLD if self.stopping_threshold is not None and self.best:
                return bool(self.monitor_op(torch.tensor(self.best.score), self.stopping_threshold))
            case Reason.DIVERGENCE_THRESHOLD if self.divergence_threshold is not None:
                return bool(self.monitor_op(-last, -self.divergence_threshold))
        return False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._should_skip_check(trainer):
            self._validated_at = trainer.global_step
            self._keep_if_best(trainer)
        super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_if_best(trainer)
        # When `max_steps` cuts an epoch short there is no new score, and the old one must not count again.
        if epoch_is_complete(trainer) or self._validated_at == trainer.global_step:
            super().on_train_epoch_end(trainer, pl_module)

    def _score(self, trainer: Trainer) -> Tensor:
        score = trainer.callback_metrics[self.monitor].squeeze()
        if trainer.world_size == 1:
            return score
        # A metric that was logged without `sync_dist` differs between processes.
        return trainer.strategy.reduce(score.to(trainer.strategy.root_device, torch.float64, copy=True)).to(score)

    def _keep_if_best(self, trainer: Trainer) -> None:
        if self.monitor not in trainer.callback_metrics:
            return
        score = float(self._score(trainer))
        sign = 1 if self.mode == "min" else -1
        if math.isfinite(score) and (self.best is None or sign * score < sign * self.best.score):
            owner = self.keeper.owner
            self.best = Best(score, trainer.current_epoch, trainer.global_step, owner.source)
            self._weights = self._stored = None  # freed before the next copy is made
            self._weights = owner.snapshot() if self.restore_best else None

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        if is_dev_run(trainer) or not self._validate_condition_metric(trainer.callback_metrics):
            return
        score = self._score(trainer)
        self._last_score = float(score)
        earlier = self.stopping_reason
        stop, message = self._evaluate_stopping_criteria(score)
        if self.wait_count and self._patience_is_suspended():
            self.wait_count = 0
            if self.stopping_reason == Reason.PATIENCE_EXHAUSTED:
                stop, message = False, None
        if stop:
            trainer.should_stop = True
            self.stopped_epoch, self.stopping_reason_message = trainer.current_epoch, message
        elif earlier != Reason.STOPPING_THRESHOLD:
            self._clear_stop()
            if earlier != Reason.NOT_STOPPED:  # `min_epochs` held the stop back, and the score has recovered
                stoppers = callbacks_of(trainer, callbacks.EarlyStopping)
                trainer.should_stop = any(c.stopping_reason != Reason.NOT_STOPPED for c in stoppers)
        if message and self.verbose:
            self._log_info(trainer, message, self.log_rank_zero_only)

    def _patience_is_suspended(self) -> bool:
        awaited = " and ".join(filter(None, (regularizer.awaited() for regularizer in self.keeper.regularizers)))
        if awaited and not self._said_waiting:
            self._said_waiting = True
            rank_zero_info(f"Early stopping counts its patience only once {awaited}.")
        return bool(awaited)

    def state_dict(self) -> dict[str, Any]:
        weights = self._stored if self._weights is None else self.keeper.owner.weights.gather(self._weights)
        return super().state_dict() | {
            "best": self.best and vars(self.best),
            "best_weights": weights,
            "last_score": self._last_score,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        self._last_score = state_dict["last_score"]
        self._weights, self._stored = None, state_dict["best_weights"]
        # A run that kept no weights cannot restore its best score.
        has_best = state_dict["best"] and (self._stored or not self.restore_best)
        self.best = Best(**state_dict["best"]) if has_best else None
