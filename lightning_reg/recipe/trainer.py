"""A recipe's `trainer` and `length` sections, as a Trainer."""

import math
import re
from itertools import permutations
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_reg.core.arguments import PositiveCount, check_argument, check_names, checked, parameters_of
from lightning_reg.core.errors import ArgumentError, InputError, suggest
from lightning_reg.data.base import DataModule
from lightning_reg.engine.run_state import is_dev_run
from lightning_reg.recipe import entries
from lightning_reg.recipe.recipe import Recipe, without_nulls

# A run provides these itself.
_RESERVED_TRAINER_KEYS = {
    "callbacks",
    "logger",
    "default_root_dir",
    "enable_checkpointing",
    "barebones",
    "plugins",
    "overfit_batches",
}
_ABOVE_ZERO = {
    *("max_epochs", "max_steps", "limit_train_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "accumulate_grad_batches"),
}
_UNLIMITED = {("max_epochs", -1), ("max_steps", -1)}
_UNITS_OF_TIME = {"weeks", "days", "hours", "minutes", "seconds", "milliseconds", "microseconds"}


class Length:
    """A run's length for data of any size. It applies unless `trainer` gives max_epochs or max_steps."""

    @checked
    def __init__(self, epochs: PositiveCount = 30, min_steps: PositiveCount = 1) -> None:
        self.epochs, self.min_steps = epochs, min_steps

    def trainer_arguments(self, steps_per_epoch: int) -> dict[str, int]:
        # Small data gets more epochs, but no more validations, so that patience keeps its meaning.
        stretch = math.ceil(self.min_steps / (self.epochs * steps_per_epoch))
        return {"max_epochs": self.epochs * stretch, "check_val_every_n_epoch": stretch}


def trainer_settings(recipe: Recipe, is_own_module: bool = False) -> dict[str, Any]:
    """Return the Trainer's arguments. A study of a user's own module may set those that a run provides itself."""
    settings, reserved = recipe.section("trainer"), set() if is_own_module else _RESERVED_TRAINER_KEYS
    with recipe.blame("trainer"):
        for name in reserved & settings.keys():
            raise ArgumentError(name, "cannot be set in a recipe. Use our module and data under your own Trainer.")
        check_names(None, settings, parameters_of(Trainer).keys())
        # The reserved ones are objects, which may be the other package's.
        return {k: v if k in _RESERVED_TRAINER_KEYS else _checked(k, v) for k, v in without_nulls(settings).items()}


def _checked(name: str, value: Any) -> Any:
    """Return an argument as the type that Lightning annotates, since it neither checks nor converts."""
    result = check_argument(Trainer.__init__, name, value)
    is_number = isinstance(value, int | float)
    if name == "max_time" and (is_number or (isinstance(value, str) and not re.fullmatch(r"\d+(:\d\d){3}", value))):
        raise ArgumentError(name, f"should be DD:HH:MM:SS, as in 00:01:30:00, or {{minutes: 90}}; got {value!r}.")
    if is_number and not isinstance(result, int | float):
        raise ArgumentError(name, f"should be a name, got {value!r}.")
    if name in ("max_time", "val_check_interval") and isinstance(value, dict):
        for unit in value.keys() - _UNITS_OF_TIME:
            raise ArgumentError(name, f"has the unknown unit {unit!r}. {suggest(str(unit), _UNITS_OF_TIME)}")
    if name in _ABOVE_ZERO and isinstance(result, int | float) and result <= 0 and (name, result) not in _UNLIMITED:
        raise ArgumentError(name, f"should be above 0, got {value}.")
    return result


def build_trainer(recipe: Recipe, data: DataModule[Any], callbacks: list[Callback], **fixed: Any) -> Trainer:
    """Return a Trainer with no logger. `fixed` wins over the recipe."""
    defaults = {"num_sanity_val_steps": 0, "enable_model_summary": False}
    settings: dict[str, Any] = defaults | trainer_settings(recipe) | fixed
    sharded = settings.get("strategy") == "fsdp2"
    try:
        if sharded:
            settings["strategy"] = "ddp"  # only to count the processes
            processes = Trainer(**settings, logger=False).world_size
            settings["strategy"] = ModelParallelStrategy(processes, 1, save_distributed_checkpoint=False)
        trainer = Trainer(**settings, callbacks=callbacks, logger=False)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {' '.join(str(error).split())}") from None
    with recipe.blame("length"):
        length = entries.construct(Length, recipe.section("length"), {})
    if not {"max_epochs", "max_steps"} & settings.keys() and not is_dev_run(trainer):
        planned = length.trainer_arguments(_steps_per_epoch(trainer, data))
        trainer.fit_loop.max_epochs = planned["max_epochs"]
        trainer.check_val_every_n_epoch = settings.get("check_val_every_n_epoch", planned["check_val_every_n_epoch"])
    return trainer


def check_room(recipe: Recipe, earlier: Recipe, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Refuse a resume whose new length could not take effect."""
    if 0 < (trainer.max_epochs or 0) <= checkpoint["epoch"]:
        raise recipe.error(
            "trainer.max_epochs", f"is {trainer.max_epochs}, but the run is in epoch {checkpoint['epoch']} already."
        )
    epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
    done = {"trainer.max_epochs": epochs, "trainer.max_steps": checkpoint["global_step"]}
    for key, other in permutations(done):
        if recipe.get(other) not in (None, earlier.get(other)) and 0 < float(recipe.get(key, 0)) <= done[key]:
            raise recipe.error(key, f"is {recipe.get(key)}, which the run has reached. Add {key}=null to train on.")


def planned_epochs(trainer: Trainer, data: DataModule[Any]) -> float:
    by_epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
    return min(by_epochs, trainer.max_steps / _steps_per_epoch(trainer, data) if trainer.max_steps > 0 else math.inf)


def placement(trainer: Trainer, data: DataModule[Any]) -> dict[str, Any]:
    """Return where a fit runs, and the samples in an optimizer step over all processes."""
    return {
        "device": str(trainer.strategy.root_device),
        "processes": trainer.world_size,
        "batch_size": data.batch_size * trainer.world_size * trainer.accumulate_grad_batches,
    }


def _steps_per_epoch(trainer: Trainer, data: DataModule[Any]) -> int:
    return math.ceil(len(data.splits["train"]) / placement(trainer, data)["batch_size"])
