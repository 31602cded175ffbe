"""What a study trains: a recipe, or a user's own module and data under a recipe's settings."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import lightning.pytorch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_reg.core.arguments import check_names
from lightning_reg.core.errors import InputError
from lightning_reg.data.base import DataModule
from lightning_reg.engine.packages import classes, package_of
from lightning_reg.engine.run_state import declared_modes
from lightning_reg.recipe import entries
from lightning_reg.recipe.build import build, build_data
from lightning_reg.recipe.recipe import Recipe, without_nulls
from lightning_reg.recipe.trainer import trainer_settings
from lightning_reg.report.wording import easing
from lightning_reg.runs.evaluation import evaluate
from lightning_reg.runs.recording import History
from lightning_reg.studies import loaders
from lightning_reg.studies.criterion import MODES
from lightning_reg.studies.predictions import validation_predictions


@dataclass
class Harness:
    """What a study adds to each fit."""

    device: int | None = None  # a GPU's number
    test: bool = False
    callbacks: list[Callback] = field(default_factory=list)
    loggers: list[Logger] = field(default_factory=list)
    folder: Path | None = None  # the trial's own

    def trainer_arguments(self, package: Any = lightning.pytorch, plugins: Any = None) -> dict[str, Any]:
        """A trial is one process, whatever a cluster says about the job, and reads no checkpoint of another."""
        environments = import_module(f"{package.__name__}.plugins.environments")
        plugins = plugins if isinstance(plugins, list) else [plugins] if plugins else []
        plugins = [plugin for plugin in plugins if not isinstance(plugin, environments.ClusterEnvironment)]
        return {
            "devices": 1 if self.device is None else [self.device],
            "num_nodes": 1,
            "strategy": "auto",
            "plugins": [*plugins, environments.LightningEnvironment()],
            "default_root_dir": self.folder,
            "enable_progress_bar": False,
        }


@dataclass
class Fitted:
    scores: dict[str, Any]
    outputs: Callable[[], tuple[Tensor, Tensor]]  # on the validation split, with its targets


class RecipeExperiment:
    def check(self, recipe: Recipe, test: bool) -> list[str]:
        """Raise the recipe's mistakes, and return what there is to say about its data and about `short_runs`."""
        parts = build(recipe if test else _without_test(recipe))
        parts.trainer([], **Harness().trainer_arguments())
        eased = parts.short_runs.findings()
        return [*parts.data.notes, *([easing(eased)] if eased else [])]

    def fingerprint(self, recipe: Recipe, test: bool) -> Any:
        with recipe.blame("data"):
            return build_data(recipe if test else _without_test(recipe)).fingerprint

    def preview(self, recipe: Recipe) -> None:
        """The names of our own figures tell their direction."""

    def fit(self, recipe: Recipe, harness: Harness) -> Fitted:
        # No study reads the gap.
        recipe = recipe.merged({"monitor": False})
        parts, history = build(recipe if harness.test else _without_test(recipe)), History()
        trainer = parts.trainer([history, *harness.callbacks], **harness.trainer_arguments())
        trainer.loggers = harness.loggers
        trainer.fit(parts.module, parts.data)
        evaluation = evaluate(parts.module.to(trainer.strategy.root_device), parts.data, parts.calibrate, harness.test)

        def outputs() -> tuple[Tensor, Tensor]:
            if evaluation.outputs is None or evaluation.targets is None:
                raise InputError("The error of a language model cannot be decomposed.")
            return evaluation.outputs, evaluation.targets

        sizes = {f"{split}_samples": len(parts.data.splits[split]) for split in ("val", "test")}
        scores = evaluation.scores | history.outcome | sizes | {MODES: declared_modes(trainer)}
        return Fitted(scores | {"device": str(trainer.strategy.root_device)}, outputs)


def _without_test(recipe: Recipe) -> Recipe:
    if recipe.get("data.test_path") is None:
        return recipe
    return recipe.merged({"data": {"test_path": None, "test_fraction": 0}})


@dataclass
class OwnExperiment:
    """`module` is called with the recipe's `model` section, and its `regularize` section gives the callbacks."""

    module: Callable[..., LightningModule]
    data: LightningDataModule | tuple[DataLoader[Any], DataLoader[Any]]

    def check(self, recipe: Recipe, test: bool) -> list[str]:
        with recipe.blame(""):
            check_names(None, recipe.settings, ["seed", "model", "regularize", "trainer", "wandb"])
        self._prepare(recipe, Harness())
        if not isinstance(self.data, DataModule):
            return []
        self.data.encoder  # noqa: B018  (reads the training data)
        return self.data.notes

    def fingerprint(self, recipe: Recipe, test: bool) -> Any:
        if isinstance(self.data, DataModule):
            return self.data.fingerprint
        data: Any = copy.copy(self.data)
        if not isinstance(data, classes("LightningDataModule")):
            return loaders.fingerprint(*data)
        try:
            data.prepare_data()
            data.setup("fit")
            return loaders.fingerprint(data.train_dataloader(), data.val_dataloader())
        except Exception:  # it may need its Trainer, and the trials will show
            return None

    def preview(self, recipe: Recipe) -> dict[str, Any] | None:
        """Return the figures of an untrained module on two batches, to see what it logs."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            short = recipe.merged({"trainer": {"limit_val_batches": 2}})
            module, trainer = self._prepare(short, Harness(folder=Path(scratch)))
            data = self._resplit({})
            try:
                if "datamodule" in data:
                    return _validated(trainer, module, datamodule=data["datamodule"])
                return _validated(trainer, module, dataloaders=data["val_dataloaders"])
            except Exception:  # it may be set up for a fit only, and the trials will show
                return None

    def _prepare(self, recipe: Recipe, harness: Harness) -> tuple[LightningModule, Any]:
        seed_everything(recipe.get("seed", 0), verbose=False)
        entries.check_entry_names(recipe, None)
        if recipe.get("regularize.weight_decay") is not None:
            raise recipe.error("regularize.weight_decay", "belongs to your module's optimizer. Pass it under `model`.")
        supplied = {"num_classes": self.data.num_classes or None} if isinstance(self.data, DataModule) else {}
        built = entries.build_entries(recipe, None, supplied)
        for name, entry in built.items():
            if not entries.is_callback(entry):
                raise recipe.error(f"regularize.{name}", "is not a callback. Give transforms to your own data.")
        with recipe.blame("model"):
            module = entries.construct(self.module, recipe.section("model"), {})
        settings = copy.deepcopy(trainer_settings(recipe, is_own_module=True))
        theirs = settings.pop("callbacks", [])
        callbacks = [*(theirs if isinstance(theirs, list | tuple) else [theirs]), *built.values(), *harness.callbacks]
        quiet = {
            "enable_checkpointing": any(isinstance(c, classes("callbacks.Checkpoint")) for c in callbacks),
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "logger": False,
        }
        fixed = harness.trainer_arguments(package_of(module), settings.get("plugins"))
        settings = quiet | settings | fixed | ({"logger": harness.loggers} if harness.loggers else {})
        callbacks = [c for c in callbacks if not isinstance(c, classes("callbacks.ProgressBar"))]
        return module, package_of(module).Trainer(**settings, callbacks=callbacks)

    def fit(self, recipe: Recipe, harness: Harness) -> Fitted:
        if harness.test:
            raise InputError("A study of your own module scores the validation data only.")
        module, trainer = self._prepare(recipe, harness)
        trainer.fit(module, **self._resplit(without_nulls(recipe.section("data"))))
        trainer.loggers = []
        val = trainer.val_dataloaders
        outputs = partial(validation_predictions, trainer, module, val)
        scores = _validated(trainer, module, dataloaders=val)
        return Fitted(scores | {"device": str(trainer.strategy.root_device)}, outputs)

    def _resplit(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return `fit`'s arguments for the data, with a study's `fold` or `resample`."""
        changes.pop("seed", None)  # the user's own splits stay
        if isinstance(self.data, DataModule):
            return {"datamodule": self.data.with_splits(**changes)}
        data: Any = copy.copy(self.data)
        if not isinstance(data, classes("LightningDataModule")):
            train, val = map(loaders.fresh_copy, data)
            train, val = _resplit_loaders(train, val, changes)
            return {"train_dataloaders": train, "val_dataloaders": val}
        if changes:  # it stays a DataModule, whose hooks may prepare the batches
            data.prepare_data()
            data.setup("fit")
            train, val = _resplit_loaders(data.train_dataloader(), data.val_dataloader(), changes)
            data.train_dataloader, data.val_dataloader = lambda: train, lambda: val
        return {"datamodule": data}


def _resplit_loaders(train: Any, val: Any, changes: dict[str, Any]) -> tuple[Any, Any]:
    if "fold" in changes:
        train, val = loaders.folded(train, *changes["fold"])
    return loaders.resampled(train, changes["resample"]) if "resample" in changes else train, val


def _validated(trainer: Any, module: LightningModule, **data: Any) -> dict[str, Any]:
    scores = {name: value for part in trainer.validate(module, verbose=False, **data) for name, value in part.items()}
    return scores | {MODES: declared_modes(trainer)}


Experiment = RecipeExperiment | OwnExperiment
