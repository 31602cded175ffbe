"""Studies on a user's own samplers, callbacks, names and directions."""

from collections import Counter
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Sampler, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torchmetrics.classification import MulticlassAccuracy

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.recipe.recipe import Recipe, load_recipe
from lightning_reg.studies.grids import grids_for
from tests import toys
from tests.callbacks.test_own_regularizer import Confidence
from tests.studies.test_studies import linear
from tests.toys import L, Toy, variant

SHORT = {"trainer": {"max_epochs": 3}}
RATES = {"model.lr": [1e-7, 0.03]}


def own(module=Toy, data=None):
    return {"module": module, "data": data or toys.loaders(), "jobs": 1}


class Named(Toy):
    def __init__(self, lr=0.05):
        super().__init__(lr=lr)
        self.accuracy = MulticlassAccuracy(3)

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        loss = F.cross_entropy(logits, batch[1])
        self.log_dict({"val/loss": loss, "val_iou": -loss, "val_score": -loss, "quality": self.accuracy})

    def on_validation_end(self):
        pass


@pytest.mark.parametrize(
    ("metric", "mode", "best"),
    [
        (None, None, 0.03),
        ("val/loss", None, 0.03),
        ("val_iou", None, 0.03),
        ("quality", None, 0.03),
        ("val_score", "max", 0.03),
        ("val_score", "min", 1e-7),
    ],
)
def test_tune_goes_in_the_metrics_direction(metric, mode, best):
    assert reg.tune(SHORT, RATES, metric=metric, mode=mode, refine=False, **own(Named)).best == {"model.lr": best}
    several = RATES | {"trainer.max_epochs": [2, 3]}
    assert reg.tune(SHORT, several, metric=metric, mode=mode, trials=6, **own(Named)).best["model.lr"] == best


@pytest.mark.parametrize(
    ("metric", "mode", "verdict"),
    [
        ("val/loss", None, "hurts"),
        ("val_iou", None, "hurts"),
        ("val_score", "max", "hurts"),
        ("val_score", "min", "helps"),
    ],
)
def test_ablate_says_helps_and_hurts_by_the_metrics_direction(metric, mode, verdict):
    recipe = {"regularize": {"penalty": {"l2": 30}}} | SHORT
    rows = reg.ablate(recipe, 5, metric=metric, mode=mode, **own(Named, toys.loaders(50, count=400))).rows
    assert [row["verdict"] for row in rows if "verdict" in row] == [verdict] * 2


def test_an_unknown_direction_is_asked_for_before_any_trial():
    with pytest.raises(reg.InputError, match=r"mode: is needed.*'val_score'"):
        reg.tune(SHORT, RATES, metric="val_score", **own(Named))
    with pytest.raises(reg.InputError, match="mode: is needed"):
        reg.ablate(SHORT, add="ema", metric="val_score", **own(Named))
    assert not Path("runs").exists()


def test_the_command_takes_a_mode():
    Path("r.yaml").write_text(linear().as_yaml())
    arguments = ["--over", "optimizer.lr=1e-6,0.1", "--no-refine", "--metric", "val_rmse", "--jobs", "1", "out=study"]
    for mode, best in (("min", 0.1), ("max", 1e-6)):
        assert main(["tune", "r.yaml", *arguments, "--mode", mode]) == 0
        assert load_recipe("study/best.yaml").get("optimizer.lr") == best


class Evens(Sampler):
    def __iter__(self):
        return iter((2 * torch.randperm(24)).tolist())

    def __len__(self):
        return 24


class Buckets:
    def __iter__(self):
        return (list(range(start, start + 16, 2)) for start in (0, 16, 32))

    def __len__(self):
        return 3


SAMPLING = {
    "subset": {"batch_size": 6, "sampler": SubsetRandomSampler(range(0, 48, 2))},
    "list": {"batch_size": 6, "sampler": list(range(0, 48, 2))},
    "weighted": {"batch_size": 6, "sampler": WeightedRandomSampler([1, 0] * 24, 200)},
    "own": {"batch_size": 6, "sampler": Evens()},
    "batches": {"batch_sampler": Buckets()},
}


def spying(seen):
    class Spy(Toy):
        def __init__(self):
            super().__init__(norm=False)

        def on_fit_start(self):
            seen.append({"train": Counter(), "val": set()})

        def on_train_batch_start(self, batch, batch_idx):
            seen[-1]["train"].update(batch[0][:, 5].long().tolist())

        def on_validation_batch_start(self, batch, batch_idx):
            seen[-1]["val"].update(batch[0][:, 5].long().tolist())

    return Spy


def numbered(**sampling):
    x, y = toys.dataset(48, 0).tensors
    rows = TensorDataset(torch.cat([x[:, :5], torch.arange(48.0)[:, None]], 1), y)
    return DataLoader(rows, **sampling), DataLoader(rows, 6, sampler=range(1, 48, 2))


@pytest.mark.parametrize("sampling", SAMPLING)
def test_folds_and_resamples_stay_inside_the_users_sampler(sampling):
    seen, evens = [], set(range(0, 48, 2))
    reg.tune(SHORT, {"seed": [0]}, 3, refine=False, **own(spying(seen), numbered(**SAMPLING[sampling])))
    assert sorted(row for fold in seen for row in fold["val"]) == sorted(evens)
    assert all(set(fold["train"]) == evens - fold["val"] for fold in seen)
    seen.clear()
    reg.bias_variance(SHORT, resamples=2, **own(spying(seen), numbered(**SAMPLING[sampling])))
    assert all(set(sample["train"]) < evens and sample["val"] == set(range(1, 48, 2)) for sample in seen)
    assert set(seen[0]["train"]) != set(seen[1]["train"])


def test_folds_cover_the_rows_of_a_sampler_that_draws_with_replacement():
    class Drawing(Evens):
        def __iter__(self):
            return iter((2 * torch.randint(24, (24,))).tolist())

    seen = []
    reg.tune(SHORT, {"seed": [0]}, 3, refine=False, **own(spying(seen), numbered(batch_size=6, sampler=Drawing())))
    assert sorted(row for fold in seen for row in fold["val"]) == list(range(0, 48, 2))


@pytest.mark.parametrize(
    ("forward", "loss", "classes"),
    [
        (lambda z: z.softmax(1), lambda p, y: F.nll_loss(p.log(), y), 3),
        (lambda z: z[:, 0], lambda z, y: F.binary_cross_entropy_with_logits(z, y.float()), 2),
        (lambda z: z[:, :1].sigmoid(), lambda p, y: F.binary_cross_entropy(p, y[:, None].float()), 2),
    ],
)
def test_the_decomposed_error_is_the_brier_score_whatever_forward_returns(forward, loss, classes):
    scores = []

    class Own(Toy):
        def training_step(self, batch):
            return loss(forward(self(batch[0])), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def on_validation_end(self):
            pass

        def on_train_end(self):
            z = self.eval()(x).detach()
            misses = z.softmax(1) - F.one_hot(y) if classes == 3 else z[:, :1].sigmoid() - y[:, None]
            scores.append(misses.square().sum(1).mean().item())

    x, y = toys.dataset(48, 0).tensors
    y = y % classes
    loader = DataLoader(TensorDataset(x, y, torch.arange(48)), 12)
    (row,) = reg.bias_variance(SHORT, resamples=2, **own(Own, (loader, loader))).rows
    assert row["error"] == pytest.approx(sum(scores) / 2, rel=1e-4)


def test_a_study_that_is_continued_with_another_schedule_trains_again():
    def study(schedule):
        recipe = {"regularize": [Confidence(weight=3, schedule=schedule)]} | SHORT
        return reg.tune(recipe, {"seed": [0]}, refine=False, out="study", **own()).rows[0]["val_loss"]

    losses = [study(lambda progress: progress), study(lambda progress: 1 - progress)]
    losses += [study(lambda progress, power=power: progress**power) for power in (2, 3)]
    assert len(set(losses)) == 4


def test_folds_keep_a_samplers_weights_and_a_datamodules_hooks():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return numbered(batch_size=50, sampler=WeightedRandomSampler([9, 1] * 24, 1000))[0]

        def val_dataloader(self):
            return numbered()[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + 100, batch[1]]

    seen = []
    reg.tune(SHORT, {"seed": [0]}, 4, refine=False, **own(spying(seen), Data()))
    counts = sum((fold["train"] for fold in seen), Counter())
    assert min(counts) == 100
    assert sum(counts[row] for row in range(100, 148, 2)) / counts.total() == pytest.approx(0.9, abs=0.02)


def test_callback_objects_are_copied_for_each_trial_and_a_study_of_them_continues(monkeypatch):
    class Once(L.Callback):
        fits = 0

        def on_fit_start(self, trainer, module):
            self.fits += 1
            assert self.fits == 1

    def study():
        trainer = {"max_epochs": 2, "callbacks": [Once(), L.callbacks.ModelCheckpoint("kept")], "logger": False}
        recipe = {"regularize": [reg.EMA(0.9), Confidence()], "trainer": trainer}
        return reg.ablate(recipe, 2, add={"sam": reg.SAM()}, out="study", **own())

    result = study()
    assert [row.get("effect of") for row in result.rows] == ["all", None, "ema", "confidence", "sam"]
    assert not any(note.startswith("Left out") for note in result.notes)
    assert "weight: 0.5" in Path("study/recipe.yaml").read_text()
    monkeypatch.setattr(Toy, "training_step", None)
    assert study().rows == result.rows


def test_objects_and_classes_reach_trials_in_other_processes():
    as_object = {"regularize": {"mine": Confidence()}} | SHORT
    as_class = {"regularize": {"mine": {"class_path": Confidence}}} | SHORT
    over = {"regularize.mine.weight": [0.1, 1]}
    rows = [
        reg.tune(recipe, over, refine=False, **own() | {"jobs": jobs}).rows
        for recipe, jobs in ((as_object, 2), (as_class, 1))
    ]
    assert rows[0] == rows[1]
    assert rows[0][0]["val_loss"] != rows[0][1]["val_loss"]


@pytest.mark.parametrize(
    ("entries", "key"),
    [
        ({}, "penalty.l2"),
        ({}, "label_smoothing"),
        ({}, "label_smoothing.epsilon"),
        ({}, "dropout.rate"),
        ({}, "sam.rho"),
        ({}, "mix.p"),
        ({"mix": {"cutmix_alpha": 0}}, "mix.mixup_alpha"),
        ({"mix": reg.Mix()}, "mix.p"),
    ],
)
def test_a_strength_of_0_is_the_run_without_it(entries, key):
    rows = reg.tune({"regularize": entries} | SHORT, {f"regularize.{key}": [0, 0.3]}, refine=False, **own()).rows
    (plain,) = reg.tune(SHORT, {"seed": [0]}, refine=False, **own()).rows
    assert rows[0]["val_loss"] == plain["val_loss"] != rows[1]["val_loss"] is not None


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("regularize.ema.decay", [0.9, 0.99, 0.999, 0.9999]),
        ("regularize.flip.p", [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ("regularize.label_smoothing.epsilon", [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ("regularize.weight_decay", [1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 10]),
        ("regularize.swa.start", [0.25, 0.5, 0.75]),
        ("regularize.rand_augment.magnitude", [3, 6, 9, 12, 15]),
        ("regularize.crop.padding", [1, 2, 3, 4, 5, 6]),
        ("optimizer.lr", [1e-5, 1e-4, 1e-3, 0.01, 0.1]),
        ("optimizer.momentum", [0.5, 0.9, 0.99]),
        ("model.dropout", [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ("data.batch_size", [16, 32, 64, 128, 256]),
    ],
)
def test_a_grid_comes_from_the_settings_own_declaration(key, values):
    assert grids_for(key, load_recipe("digits"))[0].values == pytest.approx(values)


def test_the_grid_of_a_users_own_argument_goes_by_its_default():
    def make(keep=0.2, width=8, decay=1e-4):
        pass

    keep, width, decay = grids_for(["model.keep", "model.width", "model.decay"], Recipe("own"), make)
    assert (keep.scale, width.values, decay.values[1]) == ("linear", [2, 4, 8, 16, 32], pytest.approx(1e-4))


def test_a_module_of_the_other_package_is_studied():
    steps = {name: vars(Toy)[name] for name in ("forward", "training_step", "validation_step")}

    class Other(variant(pl.LightningModule, **steps)):
        def __init__(self, lr):
            super().__init__()
            self.net, self.lr = toys.net(), lr

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    recipe = {"regularize": reg.recommended(3)} | SHORT
    assert reg.tune(recipe, RATES, refine=False, **own(Other)).best == {"model.lr": 0.03}
