"""What a study trains: a recipe, or a user's own module and data under a recipe's settings."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from lightning_reg.callbacks.soft_targets import LabelSmoothing
from lightning_reg.core.arguments import check_names
from lightning_reg.core.errors import InputError
from lightning_reg.data.base import DataModule
from lightning_reg.recipe import entries
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import Recipe, without_nulls
from lightning_reg.recipe.trainer import trainer_settings
from lightning_reg.runs.evaluation import evaluate
from lightning_reg.runs.recording import History


@dataclass
class Harness:
    """What a study adds to each fit."""

    device: int | None = None  # a GPU's number
    test: bool = False
    callbacks: list[Callback] = field(default_factory=list)
    loggers: list[Logger] = field(default_factory=list)

    def trainer_arguments(self) -> dict[str, Any]:
        alone = {"devices": 1 if self.device is None else [self.device], "num_nodes": 1, "strategy": "auto"}
        return alone | {"enable_progress_bar": False}


@dataclass
class Fitted:
    scores: dict[str, Any]
    outputs: Callable[[], tuple[Tensor, Tensor]]  # on the validation split, with its targets


class RecipeExperiment:
    def check(self, recipe: Recipe) -> dict[str, Any]:
        """Raise the recipe's mistakes, and return what `short_runs` does to it."""
        parts = build(_without_test(recipe))
        parts.trainer([], **Harness().trainer_arguments())
        return parts.short_runs.findings()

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
        return Fitted(evaluation.scores | history.outcome | sizes, outputs)


def _without_test(recipe: Recipe) -> Recipe:
    if recipe.get("data.test_path") is None:
        return recipe
    return recipe.merged({"data": {"test_path": None, "test_fraction": 0}})


@dataclass
class OwnExperiment:
    """`module` is called with the recipe's `model` section, and its `regularize` section gives the callbacks."""

    module: Callable[..., LightningModule]
    data: LightningDataModule | tuple[DataLoader[Any], DataLoader[Any]]

    def check(self, recipe: Recipe) -> None:
        with recipe.blame(""):
            check_names(None, recipe.settings, ["seed", "model", "regularize", "trainer", "wandb"])
        self._prepare(recipe)

    def _prepare(self, recipe: Recipe) -> tuple[LightningModule, list[Callback]]:
        seed_everything(recipe.get("seed", 0), verbose=False)
        entries.check_entry_names(recipe, None)
        if recipe.get("regularize.weight_decay") is not None:
            raise recipe.error("regularize.weight_decay", "belongs to your module's optimizer. Pass it under `model`.")
        supplied = {"num_classes": self.data.num_classes} if isinstance(self.data, DataModule) else {}
        built = entries.build_entries(recipe, None, supplied).values()
        callbacks = [entry for entry in built if isinstance(entry, Callback)]
        if recipe.get("regularize.label_smoothing") is not None:
            with recipe.blame("regularize.label_smoothing"):
                callbacks.append(
                    entries.construct(LabelSmoothing, recipe.section("regularize.label_smoothing"), supplied)
                )
        with recipe.blame("model"):
            return entries.construct(self.module, recipe.section("model"), {}), callbacks

    def fit(self, recipe: Recipe, harness: Harness) -> Fitted:
        if harness.test:
            raise InputError("A study of your own module scores the validation data only.")
        module, callbacks = self._prepare(recipe)
        quiet = {"enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
        settings: dict[str, Any] = quiet | trainer_settings(recipe) | harness.trainer_arguments()
        trainer = Trainer(**settings, callbacks=[*callbacks, *harness.callbacks], logger=harness.loggers or False)
        data = self._resplit(without_nulls(recipe.section("data")))
        trainer.fit(module, **data)
        trainer.loggers = []
        val = trainer.val_dataloaders
        scores: Mapping[str, float] = trainer.validate(module, val, verbose=False)[0]

        @torch.no_grad()
        def outputs() -> tuple[Tensor, Tensor]:
            pairs = [(module.eval()(x.to(module.device)).float().cpu(), y.cpu()) for x, y in val]  # type: ignore[union-attr]
            return torch.cat([x for x, _ in pairs]), torch.cat([y for _, y in pairs])

        return Fitted({name.replace("val/", "val_"): value for name, value in scores.items()}, outputs)

    def _resplit(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return `fit`'s arguments for the data, with a study's `fold` or `resample`."""
        changes.pop("seed", None)  # the user's own splits stay
        if isinstance(self.data, DataModule):
            return {"datamodule": self.data.with_splits(**changes)}
        if isinstance(self.data, LightningDataModule):
            if not changes:
                return {"datamodule": copy.copy(self.data)}
            self.data.prepare_data()
            self.data.setup("fit")
            train, val = self.data.train_dataloader(), self.data.val_dataloader()
        else:
            train, val = self.data
        if "fold" in changes:
            held = np.random.default_rng(0).permutation(len(train.dataset)) % changes["fold"][1] == changes["fold"][0]
            train, val = (_on_rows(train, np.flatnonzero(~held), True), _on_rows(train, np.flatnonzero(held), False))
        if "resample" in changes:
            count = len(train.dataset)
            train = _on_rows(train, np.random.default_rng(changes["resample"]).integers(count, size=count), True)
        return {"train_dataloaders": train, "val_dataloaders": val}


def _on_rows(loader: DataLoader[Any], rows: np.ndarray, shuffle: bool) -> DataLoader[Any]:
    return DataLoader(
        Subset(loader.dataset, rows.tolist()),
        loader.batch_size,
        shuffle,
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last and shuffle,
    )


Experiment = RecipeExperiment | OwnExperiment
