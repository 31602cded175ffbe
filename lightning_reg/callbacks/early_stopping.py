"""Early stopping that gives back the best weights."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torchmetrics import Metric

from lightning_reg.core.arguments import Count, NonNegative, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.core.metric_names import (
    Mode,
    as_logged,
    mode_from_name,
    unknown_direction,
    validation_figure,
    words_of,
)
from lightning_reg.core.regularizer import Change
from lightning_reg.engine import internals
from lightning_reg.engine.packages import LightningsEarlyStopping, Reason, classes, has_stopped
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.run_state import callbacks_of, declared_modes, is_dev_run, warn
from lightning_reg.nn.weights import Weights

# Nobody wants the lowest of these, whereas a `val_dice` may be a loss.
_NEVER_MINIMISED = {"acc", "accuracy", "auc", "auroc", "f1", "r2"}


@dataclass(frozen=True)
class Best:
    """The best score so far. `source` is "live", "EMA", "SWA", or "own" for the user's."""

    score: float
    epoch: int
    step: int
    source: str


class EarlyStopping(Regularizer, LightningsEarlyStopping):
    """Lightning's `EarlyStopping`, which also leaves the best scored weights in the module, however the run ends.

    Every strict improvement is kept; `min_delta` governs patience alone. The other arguments are Lightning's.

    Args:
        monitor: The logged figure to go by.
        mode: "min", "max", or "auto" for the direction that the task, a logged torchmetrics object or the name
            tells. By default it is "min", as in Lightning, and that is refused for a figure known to rise.
        optional: Do nothing if validation logs nothing, and accept another spelling such as `val/loss`.

    Attributes:
        best: The score, epoch and step of the weights that are restored, or None before the first finite score.
    """

    entry = "early_stopping"
    unique = False

    @checked
    def __init__(
        self,
        monitor: str = "val_loss",
        patience: Count = 5,
        mode: Mode | Literal["auto"] | None = None,
        min_delta: NonNegative = 0.0,
        restore_best: bool = True,
        *,
        optional: bool = False,
        verbose: bool = False,
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        by_name = mode_from_name(monitor)
        is_mistaken = by_name == "max" and mode == "min" and words_of(monitor)[-1] in _NEVER_MINIMISED
        if restore_best and (is_mistaken or (by_name == "max" and mode is None)):
            raise _would_restore_the_worst(monitor)
        self._asked_monitor, self._asked_mode, self.optional = monitor, mode, optional
        self._first_mode: Mode = (by_name if mode == "auto" else mode) or "min"
        LightningsEarlyStopping.__init__(
            self,
            monitor,
            min_delta=min_delta,
            patience=patience,
            verbose=verbose,
            mode=self._first_mode,
            strict=strict,
            check_finite=check_finite,
            stopping_threshold=stopping_threshold,
            divergence_threshold=divergence_threshold,
            check_on_train_epoch_end=check_on_train_epoch_end,
            log_rank_zero_only=log_rank_zero_only,
        )
        self.restore_best = self.touches_weights = restore_best
        self.reset()

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self._asked_monitor, mode=self._first_mode)

    def reset(self) -> None:
        # A callback that is used again must not hand one model's weights to the next.
        self._forget_best()
        self._clear_stop()
        self._is_idle = self._knows_mode = False
        self._last_score = math.nan
        self._validated_at = -1
        self._said_waiting = False

    def _forget_best(self) -> None:
        self.best: Best | None = None
        self.best_figures: dict[str, float] = {}
        self.best_score = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self.wait_count = 0
        self._weights: Weights | None = None
        self._stored: Weights | None = None

    def _clear_stop(self) -> None:
        self.stopped_epoch = 0
        self.stopping_reason = Reason.NOT_STOPPED
        self.stopping_reason_message = None

    def best_weights(self) -> Weights | None:
        if self._stored is not None:
            self._weights, self._stored = self.keeper.owner.weights.scatter(self._stored), None
        return self._weights

    def follow(self, change: Change) -> None:
        weights = self.best_weights()
        if weights is None:
            return
        missing = {name: value for name, value in change.earlier.items() if name not in weights}
        lost = [name for name, value in missing.items() if value is None]
        if not lost and not change.is_reshaped:
            weights |= {name: v.detach().to("cpu", copy=True) for name, v in missing.items() if v is not None}
            return
        cause = f"{min(lost)!r}, which was frozen, has been written to" if lost else "the module's layers have changed"
        warn(
            self.keeper.trainer,
            f"The best weights so far cannot be restored, because {cause}. EarlyStopping starts afresh.",
        )
        self._forget_best()

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Any) -> None:
        if self.optional and not trainer.enable_validation and validation_figure(self.monitor):
            self._stand_down("this fit has no validation")
        elif not any(isinstance(layer, Metric) for layer in pl_module.modules()):
            self._settle_mode(trainer)  # nothing that is logged later could tell more

    def _stand_down(self, reason: str) -> None:
        self._is_idle = True
        rank_zero_info(f"There is no early stopping, as {reason}. The weights at the end will be delivered.")

    def _settle_monitor(self, trainer: Trainer, logs_nothing: bool) -> None:
        if not self.optional or self._is_idle or self.monitor in trainer.callback_metrics:
            return
        if spelling := as_logged(self.monitor, trainer.callback_metrics):
            self.monitor = spelling
        elif logs_nothing and validation_figure(self.monitor):
            self._stand_down("validation logs nothing")

    def _settle_mode(self, trainer: Trainer) -> None:
        if self._knows_mode:
            return
        known = declared_modes(trainer).get(self.monitor) or mode_from_name(self.monitor)
        if self._asked_mode is None and known == "max" and self.restore_best:
            raise _would_restore_the_worst(self.monitor)
        if self._asked_mode == "auto":
            if known is None:
                raise unknown_direction(self.monitor)
            if known != self.mode:
                self._set_mode(known)
                self._forget_best()
        self._knows_mode = True

    def _set_mode(self, mode: str) -> None:
        if mode != self.mode:
            self.mode, self.min_delta = mode, -self.min_delta

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stop_still_holds():
            trainer.should_stop = True
        else:
            self._clear_stop()

    def _stop_still_holds(self) -> bool:
        """Whether a resumed run would have stopped under the settings given now."""
        last = torch.tensor(self._last_score)
        match self.reason:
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
        if trainer.state.fn != "fit":
            return
        self._settle_monitor(trainer, not trainer.sanity_checking and not internals.logged_in_validation(trainer))
        if self.monitor in trainer.callback_metrics:
            self._settle_mode(trainer)
        if not trainer.sanity_checking:
            self._validated_at = trainer.global_step
            self._keep_if_best(trainer, needs_validated_layers=True)
        super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle_monitor(trainer, self._check_on_train_epoch_end is True and not any(trainer.num_val_batches))
        if self.monitor not in internals.logged_in_validation(trainer):
            self._keep_if_best(trainer, needs_validated_layers=False)
            self.keeper.owner.end_validation()
        # When `max_steps` cuts an epoch short there is no new score, and the old one must not count again.
        if internals.epoch_is_complete(trainer) or self._validated_at == trainer.global_step:
            super().on_train_epoch_end(trainer, pl_module)

    def _score(self, trainer: Trainer) -> Tensor:
        score = trainer.callback_metrics[self.monitor].squeeze()
        if trainer.world_size == 1:
            return score
        # A metric that was logged without `sync_dist` differs between processes.
        return trainer.strategy.reduce(score.to(trainer.strategy.root_device, torch.float64, copy=True)).to(score)

    def _keep_if_best(self, trainer: Trainer, needs_validated_layers: bool) -> None:
        if self.monitor not in trainer.callback_metrics:
            return
        self._settle_mode(trainer)
        score = float(self._score(trainer))
        sign = 1 if self.mode == "min" else -1
        if not math.isfinite(score) or (self.best is not None and sign * score >= sign * self.best.score):
            return
        owner = self.keeper.owner
        owner.follow_layers()
        if needs_validated_layers and not owner.is_as_validated:
            return
        self._weights = self._stored = None  # freed before the next copy is made
        self._weights = owner.snapshot() if self.restore_best else None
        self.best = Best(score, trainer.current_epoch, trainer.global_step, owner.source)
        self.best_figures = {name: float(v) for name, v in trainer.callback_metrics.items() if _is_number(v)}

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        if self._is_idle or is_dev_run(trainer) or not self._validate_condition_metric(trainer.callback_metrics):
            return
        score = self._score(trainer)
        self._last_score = float(score)
        earlier = self.reason
        stop, message = self._evaluate_stopping_criteria(score)
        if self.wait_count and self._patience_is_suspended():
            self.wait_count = 0
            if self.reason == Reason.PATIENCE_EXHAUSTED:
                stop, message = False, None
        if stop:
            trainer.should_stop = True
            self.stopped_epoch, self.stopping_reason_message = trainer.current_epoch, message
        elif earlier != Reason.STOPPING_THRESHOLD:
            self._clear_stop()
            if earlier != Reason.NOT_STOPPED:  # `min_epochs` held the stop back, and the score has recovered
                stoppers = callbacks_of(trainer, classes("callbacks.EarlyStopping"))
                trainer.should_stop = any(map(has_stopped, stoppers))
        if message and self.verbose:
            self._log_info(trainer, message, self.log_rank_zero_only)

    def _patience_is_suspended(self) -> bool:
        awaited = " and ".join(filter(None, (r.delays_stopping() for r in self.keeper.regularizers)))
        if awaited and not self._said_waiting:
            self._said_waiting = True
            rank_zero_info(f"Early stopping counts its patience only once {awaited}.")
        return bool(awaited)

    def state_dict(self) -> dict[str, Any]:
        weights = self._stored if self._weights is None else self.keeper.owner.weights.gather(self._weights)
        return super().state_dict() | {
            "best": self.best and vars(self.best),
            "best_weights": weights,
            "best_figures": self.best_figures,
            "last_score": self._last_score,
            "mode": self.mode,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        self._last_score, self.best_figures = state_dict["last_score"], state_dict.get("best_figures", {})
        if self._asked_mode == "auto":
            self._set_mode(state_dict.get("mode", self._first_mode))
        self._weights, self._stored = None, state_dict["best_weights"]
        # A run that kept no weights cannot restore its best score.
        has_best = state_dict["best"] and (self._stored is not None or not self.restore_best)
        self.best = Best(**state_dict["best"]) if has_best else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _would_restore_the_worst(monitor: str) -> ArgumentError:
    return ArgumentError(
        "mode", f"is 'min', which would restore the weights with the worst {monitor}. Set it to 'max'."
    )
