"""What the DataModules share: splitting, seeding, loading and their part of a checkpoint."""

import copy
import os
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from annotated_types import Ge, Lt
from lightning.pytorch import LightningDataModule
from torch.utils.data import Dataset

from lightning_reg.augment import Compose, Transform
from lightning_reg.core.arguments import AtLeastTwo, Count, Fraction, PositiveCount, Share, checked
from lightning_reg.core.errors import ArgumentError, InputError
from lightning_reg.core.formats import FORMAT_VERSION, check_version
from lightning_reg.core.strength import Levels, levels_of, strengths_of
from lightning_reg.data import binding, workers
from lightning_reg.data.encoder import Encoder
from lightning_reg.data.loader import BatchLoader, Stages
from lightning_reg.data.notes import taking_notes
from lightning_reg.data.splits import Index, Rows, make_splits
from lightning_reg.engine.loading import LoadsPlainData

Source = str | Path | Dataset
Seed = Annotated[int, Ge(0), Lt(2**32)]


class DataModule[E: Encoder](LoadsPlainData, LightningDataModule):
    """The arguments that every DataModule takes.

    Args:
        batch_size: Samples in a batch, in each process.
        val_fraction: The share of the training data held out for validation, when no such split is given.
        test_fraction: The same for the test split, which is taken first. 0 makes none.
        per_class: Keep at most this many samples a class, validation included.
        fold: `(i, k)` validates on the i-th of k parts of the training data.
        resample: A seed for drawing the training split again with replacement, as a bootstrap does.
        seed: Of the splits, the order and the augmentation. By default the splits are always the same, and the
            rest follows `seed_everything`.
        num_workers: Processes that load batches. By default there are none unless files are streamed.

    Attributes:
        notes: What was left out of the data, and what else there is to know about how it was read.
    """

    encoder_class: type[E]
    transform: Any

    @checked
    def __init__(
        self,
        *,
        batch_size: PositiveCount = 64,
        val_fraction: Share = 0.1,
        test_fraction: Fraction = 0.15,
        per_class: AtLeastTwo | None = None,
        fold: tuple[Count, AtLeastTwo] | None = None,
        resample: Seed | None = None,
        seed: Seed | None = None,
        num_workers: Count | None = None,
    ) -> None:
        super().__init__()
        if fold and fold[0] >= fold[1]:
            raise ArgumentError("fold", f"counts from 0, so {fold[0]} is not one of {fold[1]} folds.")
        self.batch_size, self.val_fraction, self.test_fraction = batch_size, val_fraction, test_fraction
        self.per_class, self.fold, self.resample = per_class, fold, resample
        self.seed, self.num_workers = seed, num_workers
        self.notes: list[str] = []
        self._stored_seed: int | None = None
        self._trained_with: E | None = None
        self._began_in = FORMAT_VERSION  # the format whose rules find and group the samples
        self._stages: dict[str, Stages] = {}

    def _read_source(self) -> Any:
        """Return the samples, or where to find them."""
        raise NotImplementedError

    def _read_index(self) -> Index:
        raise NotImplementedError

    def _fit_encoder(self) -> E:
        """Learn the preprocessing from `self.splits["train"]` alone."""
        raise NotImplementedError

    def _continued(self, stored: E) -> E:
        """Return a trained model's preprocessing, with the settings that may change from one fit to the next."""
        return stored

    def _make_stages(self, split: str) -> Stages:
        """Load what is held in memory. "clean" is a sample of the training rows, treated as in evaluation."""
        raise NotImplementedError

    def _transforms_by_stage(self, *stages: str) -> dict[str, list[Any]]:
        """Sort `transform` by stage. A callable that names none joins the first."""
        found: dict[str, list[Any]] = {stage: [] for stage in stages}
        for step in flattened(self.transform):
            if (stage := getattr(step, "stage", stages[0])) not in found:
                raise ArgumentError(
                    "transform", f"{type(step).__name__} does not apply to the data of {type(self).__name__}."
                )
            found[stage].append(step)
        return found

    def _streams(self, split: str) -> bool:
        """Whether loading a batch is slow enough to need workers."""
        return False

    @cached_property
    def _source(self) -> Any:
        with taking_notes(self.notes):
            return self._read_source()

    @cached_property
    def index(self) -> Index:
        return self._read_index()

    @cached_property
    def splits(self) -> dict[str, Rows]:
        """The row numbers in "train", "val" and "test", and in "clean", a fixed sample of "train"."""
        seed = self.seed or 0
        with taking_notes(self.notes):
            splits = make_splits(self.index, seed, self.val_fraction, self.test_fraction, self.per_class, self.fold)
        if self.resample is not None:
            splits["train"] = np.random.default_rng(self.resample).choice(splits["train"], len(splits["train"]))
        splits["clean"] = np.random.default_rng(seed).permutation(splits["train"])[:1024]
        return splits

    @cached_property
    def encoder(self) -> E:
        with taking_notes(self.notes):
            return self._continued(self._trained_with) if self._trained_with else self._fit_encoder()

    @property
    def classes(self) -> list[str] | None:
        """The name of each class number, or None for regression."""
        return self.index.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes or ())

    @property
    def task_name(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def num_outputs(self) -> int:
        """What a net has to give for each sample."""
        return self.num_classes or 1

    @property
    def model_args(self) -> dict[str, Any]:
        """The `model_args` that fit a named model to this data."""
        return self.encoder.model_args()

    @property
    def training_targets(self) -> np.ndarray:
        return self.index.targets[self.splits["train"]]

    def with_splits(self, fold: tuple[int, int] | None = None, resample: int | None = None) -> Self:
        """Return a copy with other splits, which shares what has been read so far."""
        twin = copy.copy(self)
        twin.fold, twin.resample = fold or self.fold, self.resample if resample is None else resample
        twin.notes, twin._trained_with = list(self.notes), None
        twin._forget_splits()
        return twin

    def _forget_splits(self) -> None:
        for name in ("splits", "encoder", "fingerprint"):
            vars(self).pop(name, None)
        self._stages = {}

    def adapt_to(self, module: Any) -> None:
        """Follow what a module says about its inputs. A Trainer's `setup` does this by itself."""

    def findings(self, module: Any) -> dict[str, Any]:
        """Return what was inferred from the data, for a run's summary."""
        found = {"task": self.task_name, "classes": self.classes, "data_notes": self.notes}
        return {name: value for name, value in found.items() if value}

    def stages(self, split: str) -> Stages:
        if split not in self._stages:
            with taking_notes(self.notes):
                self._stages[split] = self._make_stages(split)
        return self._stages[split]

    def setup(self, stage: str | None = None) -> None:
        needed = {"fit": ("train", "val"), "validate": ("val",), None: ("train", "val", "test")}
        for split in needed.get(stage, ("test",)):
            self.stages(split)

    def loader(self, split: str, *, alone: bool = False) -> BatchLoader:
        """Return a split's loader: this process's share under a Trainer, or all of it on the CPU if `alone`."""
        if not len(self.splits[split]):
            raise InputError("There is no test split. Give one, or set test_fraction above 0.")
        trainer = None if alone else self.trainer
        stages = self.stages(split)
        count = self.num_workers
        if count is None:
            count = workers.default_count(trainer.num_devices if trainer else 1) if self._streams(split) else 0
        return BatchLoader(
            self.splits[split],
            self.index.targets,
            stages,
            batch_size=self.batch_size,
            shuffle=split == "train",
            seed=self._draw_seed(),
            num_workers=0 if split == "clean" else count,
            trainer=trainer,
            levels=self._levels() if split == "train" else [],
        )

    def _levels(self) -> list[Levels]:
        return [levels_of(step).settle() for step in flattened(self.transform) if strengths_of(type(step))]

    def train_dataloader(self) -> BatchLoader:
        return self.loader("train")

    def val_dataloader(self) -> BatchLoader:
        return self.loader("val")

    def test_dataloader(self) -> BatchLoader:
        return self.loader("test")

    def predict_dataloader(self) -> BatchLoader:
        return self.loader("test")

    def clean_train_dataloader(self) -> BatchLoader:
        """A fixed sample of the training data without augmentation, for `OverfitMonitor`."""
        return self.loader("clean")

    def _draw_seed(self) -> int:
        seeds = (self.seed, self._stored_seed, os.environ.get("PL_GLOBAL_SEED"), 0)
        return int(next(seed for seed in seeds if seed is not None))

    def continue_from(self, state: dict[str, Any]) -> None:
        """Read the data as a checkpoint's run did, or refuse if it is other data. Call it before building the net."""
        check_version(state, "The checkpoint")
        self._adopt(self._encoder_in(state), state.get("began_in", 1))
        self._require_classes(state)
        binding.require_same(state, self.index, self.splits)

    def _encoder_in(self, state: dict[str, Any]) -> E:
        if state["kind"] != self.encoder_class.kind:
            raise InputError(f"The checkpoint is of {state['kind']} data, not of {self.encoder_class.kind} data.")
        return self.encoder_class.from_stored(state["encoder"])

    def _adopt(self, encoder: E, began_in: int) -> None:
        self._trained_with, self._began_in = encoder, began_in
        self._forget_samples()

    def _forget_samples(self) -> None:
        for name in ("index", "_source"):
            vars(self).pop(name, None)
        self._forget_splits()

    def _require_classes(self, state: dict[str, Any]) -> None:
        if state["classes"] != self.classes:
            differing = set(state["classes"] or ()) ^ set(self.classes or ())
            raise InputError(f"The checkpoint and the data have different classes: {sorted(differing)[:10]}.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "began_in": self._began_in,
            "kind": self.encoder.kind,
            "encoder": asdict(self.encoder),
            "classes": self.classes,
            "seed": self._draw_seed(),
            "samples": self.fingerprint,
            "strengths": [levels.changes() for levels in self._levels()],
        }

    @cached_property
    def fingerprint(self) -> dict[str, list[Any]]:
        """The size of each split, and a digest of its samples and their targets."""
        return binding.fingerprint(self.index, self.splits)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "The checkpoint")
        self._stored_seed = state_dict["seed"]
        if len(changes := state_dict.get("strengths", ())) == len(self._levels()):
            for levels, own in zip(self._levels(), changes, strict=True):
                levels.redo(own)
        stored, began_in = self._encoder_in(state_dict), state_dict.get("began_in", 1)
        is_resuming = self.trainer is not None and self.trainer.state.fn == "fit"
        # A model goes on with, and is scored on, inputs like those that it learnt from.
        wanted, own = self._continued(stored) if is_resuming else stored, self.encoder
        if (wanted, began_in) != (own, self._began_in):
            self._adopt(stored, began_in)
            self.encoder = wanted
        self._require_classes(state_dict)
        if is_resuming:
            binding.require_same(state_dict, self.index, self.splits)
            if wanted.model_args() != own.model_args():  # the net has been built for `own`
                raise binding.refusal("The columns or the tokens are not those that the checkpoint was trained on.")


def given_splits(train: Any, val: Any, test: Any) -> dict[str, Any]:
    for argument, other in (("val_path", val), ("test_path", test)):
        if (
            isinstance(train, str | Path)
            and isinstance(other, str | Path)
            and Path(train).resolve() == Path(other).resolve()
        ):
            raise ArgumentError(argument, "is the training data. Leave it out, and a split is held out for you.")
    return {split: source for split, source in (("train", train), ("val", val), ("test", test)) if source is not None}


def are_all_ours(steps: Iterable[Any]) -> bool:
    """Ours run as well on the host. Any other callable may have been written for a GPU."""
    return all(isinstance(step, Transform) for step in steps)


def flattened(transform: Any) -> Iterable[Any]:
    if isinstance(transform, list | tuple | Compose):
        for step in transform.transforms if isinstance(transform, Compose) else transform:
            yield from flattened(step)
    elif callable(transform):
        yield transform
    elif transform is not None:
        raise ArgumentError("transform", f"should be a transform or a list of them, got {transform!r}.")
