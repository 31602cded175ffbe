"""What the LightningModules share: the optimizer, the schedule, the fast path and scoring."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DistributedSampler

from lightning_reg.core.arguments import Fraction, LearningRate, NonNegative, Probability, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.formats import CHECKPOINT_KEY, FORMAT_VERSION, check_version
from lightning_reg.core.regularizer import Hooks
from lightning_reg.core.strength import Tried
from lightning_reg.core.task import Task, TaskModule
from lightning_reg.engine import internals
from lightning_reg.engine.loading import LoadsPlainData
from lightning_reg.engine.run_state import callbacks_of, scheduled_step
from lightning_reg.functional.schedules import warmup_cosine
from lightning_reg.models.create import create_model
from lightning_reg.nn import sharding
from lightning_reg.nn.dropout import find_dropout
from lightning_reg.nn.experts import balance_loss, expert_layers
from lightning_reg.nn.modes import evaluation_mode
from lightning_reg.nn.selection import Patterns
from lightning_reg.optim import hardware
from lightning_reg.optim.create import OptimizerName, create_optimizer, parameter_groups
from lightning_reg.optim.groups import Groups
from lightning_reg.tasks.labels import reach


class LitModule(TaskModule, LoadsPlainData, LightningModule):
    """A net, a task and an optimizer. These are the arguments that every one of our modules takes.

    Args:
        model: A bundled net's or a timm model's name, or any `nn.Module`.
        pretrained: Whether a named model starts from its published weights.
        model_args: Passed to a named model. A DataModule's `model_args` are the ones that its inputs need.
        optimizer: "adamw", "sgd" with Nesterov momentum, or "muon" for the hidden matrices and AdamW for the rest.
        lr: The peak learning rate.
        backbone_lr_share: The share of `lr` for all but a timm model's classifier, to spare pretrained features.
        momentum: Of SGD and Muon, and AdamW's first beta.
        schedule: "cosine" rises over the share `warmup` of the run and then falls to 0; "constant" stays at `lr`.
        weight_decay: For all weights but biases, normalisation and what `no_weight_decay()` lists.
        decay_include: Glob patterns that narrow the decayed weights.
        decay_exclude: Glob patterns of further exempt weights.
        bf16: Train in bfloat16 under a Trainer of full precision; scoring stays in full precision. By default on
            for named models other than those for tables, where the hardware does it natively.
        channels_last: By default on for named models.
        compile: Whether to use `torch.compile`.
    """

    task_class: ClassVar[type[Task]]

    @checked
    def __init__(
        self,
        model: str | nn.Module,
        num_outputs: int,
        pretrained: bool = False,
        *,
        model_args: dict[str, Any] | None = None,
        optimizer: OptimizerName = "adamw",
        lr: LearningRate = 1e-3,
        backbone_lr_share: Probability = 1.0,
        momentum: Annotated[Fraction, Tried("window", (0.5, 0.9, 0.99))] = 0.9,
        schedule: Literal["cosine", "constant"] = "cosine",
        warmup: Fraction = 0.05,
        weight_decay: NonNegative = 0.05,
        decay_include: Patterns = None,
        decay_exclude: Patterns = None,
        bf16: bool | None = None,
        channels_last: bool | None = None,
        compile: bool = False,
        input_statistics: tuple[list[float], list[float]] | None = None,
    ) -> None:
        super().__init__()
        named = isinstance(model, str)
        if isinstance(model, str):
            self.model = create_model(model, num_outputs, pretrained, model_args or {})
        elif pretrained or model_args:
            raise InputError("`pretrained` and `model_args` are for a named model, not for an nn.Module.")
        else:
            self.model = getattr(model, "_orig_mod", model)  # so that a checkpoint has plain keys
            vars(self)["_compiled"] = model if self.model is not model else None
        if pretrained and (published := getattr(self.model, "pretrained_cfg", None)):
            input_statistics = list(published["mean"]), list(published["std"])
        if backbone_lr_share < 1 and not hasattr(self.model, "get_classifier"):
            raise ArgumentError("backbone_lr_share", "needs a model with timm's `get_classifier()`. Set it to 1.")
        self.input_statistics = input_statistics
        self.channels_last = named if channels_last is None else channels_last
        if self.channels_last:
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                tensor.data = (
                    tensor.data.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor.data
                )
        if compile:
            self.model.compile()
        self._num_outputs = num_outputs
        self._wants_bf16 = named and getattr(self.model, "gains_from_bf16", True) if bf16 is None else None
        self._autocast: bool | None = False  # None until a batch is large enough for it
        self._tried_sides: torch.Size | None = None
        self._total_steps: float | None = None
        self._is_resuming = False
        self._experts = expert_layers(self.model)
        # `pretrained` is left out: a checkpoint has the weights, and loading it must not fetch them again.
        self._settings = {
            **({"model": model, "model_args": getattr(self.model, "rebuild_args", model_args)} if named else {}),
            "optimizer": optimizer, "lr": lr, "backbone_lr_share": backbone_lr_share, "momentum": momentum,
            "schedule": schedule, "warmup": warmup,
            "weight_decay": weight_decay, "decay_include": decay_include, "decay_exclude": decay_exclude,
            "bf16": bf16, "channels_last": channels_last, "input_statistics": input_statistics,
        }  # fmt: skip

    def _finish_init(self, **settings: Any) -> None:
        self.save_hyperparameters(self._settings | settings)
        self.task = self.task_class(self.hparams)
        self.val_metrics = nn.ModuleDict(self.task.metrics(for_test=False))
        self.test_metrics = nn.ModuleDict(self.task.metrics(for_test=True))
        self._smooths_itself = True

    def forward(self, x: Tensor) -> Tensor:
        compiled = vars(self).get("_compiled")
        return self.task.in_units((self.model if compiled is None else compiled)(x))

    def calibrated(self, outputs: Tensor) -> Tensor:
        """Return the outputs as they are tested and predicted. Validation scores them as they are."""
        return self.task.calibrated(outputs)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        x, y = batch
        if self._autocast is None and x.shape[2:] != self._tried_sides:
            self._try_bf16(x)
        with self._training_precision():
            outputs = self(x)
        target = reach(y, outputs)
        self._smooths_itself = target.smoothing is None
        loss = self.task.loss(outputs, target)
        if trainer := internals.trainer_of(self):
            self.log("train_loss", loss, on_step=False, on_epoch=True, prog_bar=True, batch_size=len(x), sync_dist=True)
            if internals.is_logging_step(trainer):
                self.log("train_loss_step", loss)
        return loss + balance_loss(*self._experts) if self._experts else loss

    @torch.compiler.disable
    def _try_bf16(self, x: Tensor) -> None:
        self._tried_sides = x.shape[2:]
        self._autocast = hardware.is_right_in_bf16(self, x) or None
        if self._autocast and self.hparams["bf16"] is None:
            rank_zero_info("Training in bfloat16, which this device does natively. `bf16=False` turns that off.")

    def _training_precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._autocast else nullcontext()

    def on_train_epoch_end(self) -> None:
        self.log("lr", float(self.trainer.optimizers[0].param_groups[0]["lr"]), sync_dist=True)
        for name in ("weight_decay", "label_smoothing") if self._smooths_itself else ("weight_decay",):
            if self.hparams.get(name):
                self.log(f"reg/{name}", self.hparams[name], sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        self._score_batch("val", self(batch[0]), batch[1], batch_idx, self.trainer.val_dataloaders)

    def test_step(self, batch: Any, batch_idx: int = 0) -> None:
        self._score_batch("test", self.calibrated(self(batch[0])), batch[1], batch_idx, self.trainer.test_dataloaders)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        return self.calibrated(self(batch if isinstance(batch, Tensor) else batch[0]))

    def _score_batch(self, split: str, outputs: Tensor, targets: Tensor, batch_idx: int, loader: Any) -> None:
        metrics = self.val_metrics if split == "val" else self.test_metrics
        count = len(targets) - _repeats(loader, batch_idx)
        if count:
            self.task.update(metrics, outputs[:count].float(), targets[:count])
        for name, metric in metrics.items():
            self.log(f"{split}_{name}", metric, prog_bar=name in ("loss", "acc", "rmse"))  # type: ignore[arg-type]

    @torch.no_grad()
    def outputs(self, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the outputs and targets of each batch in evaluation mode, without a Trainer."""
        with evaluation_mode(self):
            for x, y in batches:
                yield (
                    self(x.to(self.device, self.dtype if x.is_floating_point() else None)).float(),
                    y.to(self.device),
                )

    def score(
        self, pairs: Iterable[tuple[Tensor, Tensor]], across_processes: bool = False, for_test: bool = False
    ) -> dict[str, float]:
        """Return the loss and the metrics of pairs from `outputs`."""
        metrics = {name: metric.to(self.device) for name, metric in self.task.metrics(for_test).items()}
        for metric in metrics.values():
            metric._to_sync = metric.sync_on_compute = across_processes
        for outputs, targets in pairs:
            self.task.update(metrics, outputs, targets)
        return {name: float(metric.compute()) for name, metric in metrics.items()}

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.task.prepare(self._training_targets())

    def _training_targets(self) -> Any:
        """Return those of one of our DataModules, or None."""
        return getattr(self.trainer.datamodule, "training_targets", None)  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        if internals.trainer_of(self) is not None and self.device_mesh is not None:
            sharding.shard(self.model, self.device_mesh["data_parallel"])

    def _groups(self) -> Groups:
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        trainer = internals.trainer_of(self)
        clips = (
            trainer is not None and trainer.gradient_clip_val and isinstance(trainer.precision_plugin, MixedPrecision)
        )
        fused = hardware.has_fused_optimizers(self.device) and not clips
        return parameter_groups(self.model, self._num_outputs, self.hparams, fused)

    def configure_optimizers(self) -> Any:
        optimizer = create_optimizer(self.hparams["optimizer"], self._groups())
        self._total_steps = None
        self._scheduler = LambdaLR(optimizer, self._rate_share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        for metric in self.val_metrics.values():
            metric.reset()  # type: ignore[operator]  # `validate` leaves inference tensors, which a fit cannot update

    def on_train_start(self) -> None:
        trainer = self.trainer
        self.task.begin(self._training_targets())
        wanted = self.hparams["bf16"] or (self._wants_bf16 and hardware.has_native_bf16(self.device))
        self._autocast = None if wanted and trainer.precision == "32-true" else False
        self._tried_sides = None
        # Asked only now: in `configure_optimizers` it would start the loader before a checkpoint is restored.
        self._total_steps = trainer.estimated_stepping_batches
        if self.hparams["schedule"] == "cosine" and not 0 < self._total_steps < float("inf"):
            raise InputError("The cosine schedule needs the Trainer's max_epochs or max_steps, or schedule='constant'.")
        if not any(config.scheduler is self._scheduler for config in trainer.lr_scheduler_configs):
            return  # Lightning's learning-rate finder has put in its own
        self._apply_settings()
        self._is_resuming = trainer.global_step > 0

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._is_resuming:
            self._is_resuming = False
            self._scheduler.last_epoch = scheduled_step(self.trainer, batch_idx)
            self._apply_settings()

    def _apply_settings(self) -> None:
        """A restored optimizer brings its old settings along, and those given now win."""
        groups = self._scheduler.optimizer.param_groups
        wanted_groups = self._groups()
        self._scheduler.base_lrs = [group["lr"] for group in wanted_groups]
        for group, now in zip(groups, wanted_groups, strict=True):
            del now["params"]  # after a sanity check, FSDP2 shows gathered copies of them, which no step may take
            group.update(now, initial_lr=now["lr"], lr=now["lr"] * self._rate_share(self._scheduler.last_epoch))

    def _rate_share(self, step: int) -> float:
        if self._total_steps is None or self.hparams["schedule"] == "constant":
            return 1.0
        return warmup_cosine(step, self._total_steps, self.hparams["warmup"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = next(kind.__name__ for kind in reversed(type(self).__mro__) if "task_class" in vars(kind))
        rates = {name: site.rate for name, site in find_dropout(self).items()}
        for regularizer in callbacks_of(self.trainer, Hooks):
            rates |= regularizer.dropout_rates()
        checkpoint.setdefault(CHECKPOINT_KEY, {}).update(format_version=FORMAT_VERSION, module=ours, dropout=rates)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if CHECKPOINT_KEY in checkpoint:
            check_version(checkpoint[CHECKPOINT_KEY], "The checkpoint")
        if internals.trainer_of(self) is not None:  # without one, the constructor has been given the settings
            self.task.adopt(checkpoint.get("hyper_parameters", {}))


def _repeats(loader: Any, batch_idx: int) -> int:
    """Return 1 if the batch ends in a sample that `DistributedSampler` repeated to even out the processes."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or batch_idx != len(loader) - 1 or loader.drop_last:
        return 0
    last_place = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas
    return int(last_place >= len(sampler.dataset))  # type: ignore[arg-type]
