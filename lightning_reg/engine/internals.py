"""Every private name of Lightning's that the library reaches for. They are why its version has a cap."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor
from torchmetrics import Metric

from lightning_reg.engine.packages import package_of
from lightning_reg.nn.overrides import Overrides

class_only_method: Any = _restricted_classmethod  # a classmethod that refuses to be called on an instance


def trainer_of(pl_module: Any) -> Any:
    """Return the module's Trainer, or None."""
    return getattr(pl_module, "_trainer", None)


def is_compiled_whole(pl_module: Any) -> bool:
    return getattr(pl_module, "_compiler_ctx", None) is not None


def epoch_is_complete(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_accumulating(trainer: Any) -> bool:
    return trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Any) -> bool:
    return trainer._logger_connector.should_update_logs


def log_now(trainer: Any, values: dict[str, float]) -> None:
    """Write to the loggers, at the step that Lightning's own figures have."""
    for logger in trainer.loggers:
        logger.log_metrics(values, step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def _logged_in(loop: Any) -> dict[str, Any]:
    results = loop._results
    return {name: r for r in results.values() for on in (True, False) for name in results._forked_name(r, on)}


def logged_in_training(trainer: Any) -> set[str]:
    return set(_logged_in(trainer.fit_loop.epoch_loop))


def logged_in_validation(trainer: Any) -> set[str]:
    return set(_logged_in(trainer.fit_loop.epoch_loop.val_loop))


def logged_metrics(trainer: Any) -> dict[str, Metric]:
    """Return the torchmetrics objects that have been logged, by name."""
    loops = (trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop)
    return {name: r.value for loop in loops for name, r in _logged_in(loop).items() if isinstance(r.value, Metric)}


def loader_that_logs(trainer: Any, name: str | None) -> int | None:
    """Return the number of the validation loader in whose steps a figure is logged."""
    result = _logged_in(trainer.fit_loop.epoch_loop.val_loop).get(name or "")
    return None if result is None else result.meta.dataloader_idx


def after_first_batch(trainer: Any, name: str | None) -> float | None:
    """Return what a validation that has had one batch has logged under a name."""
    result = _logged_in(trainer.fit_loop.epoch_loop.val_loop).get(name or "")
    if result is None or result.has_reset:
        return None
    if isinstance(result.value, Metric):
        return None if result.value._forward_cache is None else float(result.value._forward_cache)
    return float(result.value / result.cumulated_batch_size) if result.meta.is_mean_reduction else None


def training_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def on_device(trainer: Any, batch: Any) -> Any:
    """Return a loader's batch as a step would receive it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def training_batches(trainer: Any, limit: int) -> Iterator[Any]:
    """Pass over the training data once more. This restarts persistent workers, so do it between epochs."""
    loaders = trainer.fit_loop._combined_loader
    for batch, _, _ in islice(type(loaders)(loaders.iterables, loaders._mode), limit):
        yield on_device(trainer, batch)


def wrapped_optimizers(trainer: Any) -> list[Any]:
    """Return what `LightningModule.optimizers` hands out."""
    return trainer.strategy._lightning_optimizers


def mute_loggers(trainer: Any, overrides: Overrides) -> None:
    if trainer.loggers:
        overrides.set(trainer, "_loggers", [package_of(trainer).loggers.logger.DummyLogger()])


def cluster_environment(trainer: Any) -> Any:
    return trainer._accelerator_connector.cluster_environment


def set_root_folder(trainer: Any, folder: Path) -> None:
    """Under SLURM, Lightning silently continues from any `hpc_ckpt_*.ckpt` there. It is the working folder at first."""
    trainer._default_root_dir = str(folder)


def set_hyperparameter_logging(pl_module: Any, enabled: bool) -> None:
    """As the Trainer's `enable_autolog_hparams`, which 2.5 lacks."""
    pl_module._log_hyperparams = enabled


def weights_only_checkpoint(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=True)


def divert_ranked_saves(saver: Any, overrides: Overrides, save: Callable[..., None]) -> None:
    """Have a `ModelCheckpoint` call `save(original, trainer, figures)` for each file that it would rank."""
    original = saver._save_topk_checkpoint
    overrides.set(saver, "_save_topk_checkpoint", lambda trainer, figures: save(original, trainer, figures))


def figures_for_saving(saver: Any, trainer: Any) -> dict[str, Tensor]:
    return saver._monitor_candidates(trainer)


def has_just_saved(saver: Any, trainer: Any) -> bool:
    return saver._last_global_step_saved == trainer.global_step


def save_as_best(saver: Any, trainer: Any, figures: dict[str, Tensor]) -> None:
    """Have a `ModelCheckpoint` without a monitor write the file that `ckpt_path="best"` opens."""
    saver._save_none_monitor_checkpoint(trainer, figures)
    if saver.save_last == "link":
        saver._save_last_checkpoint(trainer, figures)


def move_to_batch(trainer: Any, done: int) -> None:
    """Have a resumed epoch count `done` batches as behind it."""
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.ready = current.started = current.processed = current.completed = done


def running_means(trainer: Any) -> dict[str, Any]:
    """Return what training steps have logged towards their means over the epoch, each with a sum and a count."""
    results = trainer.fit_loop.epoch_loop._results
    return {
        results._forked_name(result, on_step=False)[1]: result
        for result in results.values()
        if result.is_tensor and result.meta.on_epoch and result.meta.is_mean_reduction and "epoch" not in result.meta.fx
    }


def reenter_between_epochs(trainer: Any, plateau_step_due: bool) -> None:
    loop = trainer.fit_loop
    loop._restarting = loop._resuming_from_checkpoint = loop.epoch_loop.restarting = False
    loop.reset_restart_stage()
    if plateau_step_due:
        loop.epoch_progress.current.completed -= 1  # a scheduler's `frequency` goes by the epoch that ended
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop.epoch_progress.current.completed += 1


def reenter_in_an_epoch(trainer: Any, batches_done: int, validated: bool) -> None:
    loop, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    loop._restarting = loop._resuming_from_checkpoint = False
    # Each package has enums of its own.
    loop._restart_stage = package_of(trainer).loops.fit_loop.RestartStage.RESTARTED_MID_EPOCH
    if not validated:
        validation._restart_stage = package_of(trainer).loops.evaluation_loop.RestartStage.RESTARTED_MID_EVALUATION
    loop.epoch_loop.batch_progress.is_last_batch |= batches_done >= trainer.num_training_batches
    loop._data_fetcher.done = loop.epoch_loop.batch_progress.is_last_batch
