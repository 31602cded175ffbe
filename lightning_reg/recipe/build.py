"""From a recipe to the objects that train. Every mistake in it is found here, before any file is written."""

import os
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from torch import nn

from lightning_reg.callbacks.early_stopping import EarlyStopping
from lightning_reg.callbacks.monitoring.overfit_monitor import OverfitMonitor
from lightning_reg.callbacks.resizing import ProgressiveResizing, shrunk
from lightning_reg.callbacks.resuming.exact_resume import ExactResume
from lightning_reg.core.arguments import check_argument, check_names, parameters_of
from lightning_reg.core.errors import ArgumentError, InputError, first_line, suggest
from lightning_reg.data.base import DataModule, Seed
from lightning_reg.engine.internals import set_hyperparameter_logging
from lightning_reg.models.create import BUNDLED, HUGGING_FACE
from lightning_reg.modules.base import LitModule
from lightning_reg.modules.by_task import MODULES
from lightning_reg.recipe import entries
from lightning_reg.recipe.recipe import Recipe, without_nulls
from lightning_reg.recipe.short_runs import ShortRuns
from lightning_reg.recipe.trainer import build_trainer, planned_epochs, trainer_settings

DATA_MODULES = {
    "image": "ImageDataModule",
    "audio": "AudioDataModule",
    "text": "TextDataModule",
    "tabular": "TabularDataModule",
    "corpus": "CorpusDataModule",
}
_SECTIONS = ("data", "model", "optimizer", "regularize", "length", "short_runs", "trainer", "monitor", "wandb")
_OPTIMIZER_KEYS = (
    "name",
    "lr",
    "backbone_lr_share",
    "momentum",
    "schedule",
    "warmup",
    "decay_include",
    "decay_exclude",
)
_MODULE_KEYS = ("pretrained", "class_weights", "bf16", "channels_last", "compile")
_MISFITS = (RuntimeError, AssertionError, ValueError, TypeError, IndexError)  # how nets refuse a shape


@dataclass
class Parts:
    recipe: Recipe
    seed: int
    calibrate: bool
    data: DataModule[Any]
    module: LitModule
    callbacks: list[Callback]
    short_runs: ShortRuns

    def trainer(self, callbacks: list[Callback], **fixed: Any) -> Trainer:
        trainer = build_trainer(self.recipe, self.data, [*self.callbacks, *callbacks], **fixed)
        # A tracker is given the recipe, whose `model` these would replace.
        set_hyperparameter_logging(self.module, bool(self.recipe.get("trainer.enable_autolog_hparams")))
        self.short_runs.plan_for(planned_epochs(trainer, self.data))
        return trainer


def _top_level(seed: Seed = 0, calibrate: bool = True, out: str = "", resume: str = "") -> None:
    """The annotations of the settings that are not sections."""


def build_data(recipe: Recipe) -> Any:
    """Return the recipe's DataModule, which has read nothing yet, and has no transform."""
    kind = recipe.get("data.kind", "image")
    if kind not in list(DATA_MODULES):
        raise recipe.error("data.kind", f"unknown kind {kind!r}. {suggest(str(kind), DATA_MODULES)}")
    arguments = {name: value for name, value in recipe.section("data").items() if name != "kind"}
    model = str(recipe.get("model.name"))
    tokenizer = model.removeprefix(HUGGING_FACE) if model.startswith(HUGGING_FACE) else None
    supplied = {"seed": recipe.get("seed", 0), "tokenizer": tokenizer}
    with recipe.blame("data"):
        return entries.construct(resolve_name(f"lightning_reg:{DATA_MODULES[kind]}"), arguments, supplied)


def build(recipe: Recipe, trained_on: dict[str, Any] | None = None) -> Parts:
    """`trained_on` is the data's part of the checkpoint that a resumed run goes on from."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it would call the network
    with recipe.blame(""):
        check_names(None, recipe.settings, [*_SECTIONS, "seed", "calibrate", "out", "resume"])
        seed = check_argument(_top_level, "seed", recipe.get("seed", 0))
        calibrate = check_argument(_top_level, "calibrate", recipe.get("calibrate", True))
    seed_everything(seed, verbose=False)
    trainer_settings(recipe)
    data, kind = build_data(recipe), recipe.get("data.kind", "image")
    entries.check_entry_names(recipe, kind)
    with recipe.blame("data"):
        if trained_on:
            data.continue_from(trained_on)
        supplied = {"num_classes": data.num_classes or None}
        if kind == "image":
            supplied["size"] = data.default_size()
    built = entries.build_entries(recipe, kind, supplied)
    data.transform = [entry for entry in built.values() if not entries.is_callback(entry)]
    with recipe.blame("short_runs"):
        short_runs = ShortRuns(recipe.section("short_runs"), built, entries.entry_names())
    with recipe.blame("data"):
        data.encoder  # noqa: B018  (reads the training data)
    module = build_module(recipe, data)
    if "label_smoothing" in built and not module.task.has_classes:
        raise recipe.error("regularize.label_smoothing", "cannot act on a target that is a number. Set it to null.")
    with recipe.blame("data"):
        data.adapt_to(module)
        data.setup("fit")
    _try_one_batch(recipe, module, data, built.get("progressive_resizing"))
    logged = ["train_loss", *(f"val_{name}" for name in module.val_metrics)]
    monitor = recipe.get("regularize.early_stopping.monitor", "val_loss")
    if monitor == "val_loss_calibrated" and monitor not in logged:  # a generic recipe, on a target that is a number
        built["early_stopping"] = entries.construct(
            EarlyStopping, recipe.section("regularize.early_stopping") | {"monitor": "val_loss"}, {}
        )
    elif monitor not in logged:
        raise recipe.error(
            "regularize.early_stopping.monitor", f"{monitor!r} is not logged. {suggest(monitor, logged)}"
        )
    callbacks = [*filter(entries.is_callback, built.values()), ExactResume()]
    if recipe.get("monitor", True) is not False:
        with recipe.blame("monitor"):
            callbacks.append(
                entries.construct(
                    OverfitMonitor, {} if recipe.get("monitor") is True else recipe.section("monitor"), {}
                )
            )
    return Parts(recipe, seed, calibrate, data, module, callbacks, short_runs)


def build_module(recipe: Recipe, data: DataModule[Any]) -> LitModule:
    optimizer = recipe.section("optimizer")
    with recipe.blame("optimizer"):
        check_names(None, optimizer, _OPTIMIZER_KEYS)
    optimizer["optimizer"] = optimizer.pop("name", None)
    settings = without_nulls(recipe.section("model"))
    shared = {key: settings.pop(key) for key in _MODULE_KEYS if key in settings}
    shared |= without_nulls(optimizer) | {"weight_decay": recipe.get("regularize.weight_decay") or 0.0}
    if recipe.get("trainer.precision") is not None:
        shared.setdefault("bf16", False)
    module_class, outputs = MODULES[data.task_name], data.num_outputs
    if "label_smoothing" in parameters_of(module_class):
        shared["label_smoothing"] = 0.0  # a recipe smooths through the callback
    if "class_weights" in shared and "class_weights" not in parameters_of(module_class):
        raise recipe.error("model.class_weights", "is for classification.")
    if recipe.get("regularize.dropout") and (own := {"dropout", "drop_rate"} & settings.keys()):
        raise recipe.error(f"model.{own.pop()}", "would be overridden. Set regularize.dropout.rate instead.")
    sources = {key: f"optimizer.{key}" for key in _OPTIMIZER_KEYS[1:]} | {
        "optimizer": "optimizer.name",
        "model": "model.name",
        "weight_decay": "regularize.weight_decay",
    }
    with recipe.blame("model", {key: source for key, source in sources.items() if key not in settings}):
        name = settings.pop("name", None)
        if not isinstance(name, str):
            raise ArgumentError("name", f"is needed: one of timm's models, an import path, or {', '.join(BUNDLED)}.")
        if not is_import_path(name):
            return module_class(name, outputs, model_args=data.model_args | settings, **shared)
        supplied = {"num_classes": outputs, "num_outputs": outputs, **data.model_args}
        model = entries.construct(entries.imported(name, "name"), settings, supplied)
        if not isinstance(model, nn.Module):
            raise ArgumentError("name", f"{name!r} should make an nn.Module, but gave a {type(model).__name__}.")
        module = module_class(model, outputs, **shared)
        module.hparams["_own_model_args"] = settings  # for `predict --model`
        return module


def is_import_path(name: str) -> bool:
    """Tell `nets.Tiny` and `nets:Tiny` from `resnet18.a1_in1k` and `hf:NAME`."""
    if name.partition(":")[0] in ("hf", "hf-hub", "hf_hub", "local-dir") or name in BUNDLED:
        return False
    import timm

    return ":" in name or ("." in name and not timm.is_model(name))


def _try_one_batch(recipe: Recipe, module: LitModule, data: DataModule[Any], resizing: Any) -> None:
    stages = data.stages("train")
    rows = data.splits["train"][:2]
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            x, y = stages.finish(stages.augment(stages.load(rows)), torch.from_numpy(data.index.targets[rows]))
        except (ValueError, TypeError) as error:
            if type(error) is InputError:  # about a file, not about a transform
                raise
            raise recipe.error("regularize", str(error)) from None
        try:
            module.score(module.outputs([(x, y)]))
        except ArgumentError as error:
            raise recipe.error(f"model.{error.name}", error.problem) from None
        except _MISFITS as error:
            cause = first_line(error)
            raise recipe.error(
                "model.name", f"does not fit this data, whose batches have the shape {tuple(x.shape)}: {cause}"
            ) from None
        try:
            if isinstance(resizing, ProgressiveResizing):
                module.score(module.outputs((shrunk(x, scale), y) for scale in set(resizing.scales)))
        except _MISFITS as error:
            cause = first_line(error)
            raise recipe.error(
                "regularize.progressive_resizing", f"needs images, and a net for any size. Set it to null. ({cause})"
            ) from None
