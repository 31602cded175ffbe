"""`recommended()` knows its direction, has no side effects, and suits a fit without validation."""

import copy
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassHammingDistance
from torchmetrics.functional.classification import multiclass_calibration_error

import lightning_reg as reg
from lightning_reg.core.metric_names import mode_from_name
from tests.commands import python
from tests.toys import CALLBACKS, L, Toy, assert_same, dataset, fit, loaders, make_callback, save_all, val_loss, variant

NAMES = {
    "max": "val_iou val/mIoU val_acc1 val_top5 valid_dice val_mAP_50 val/f1_macro val_auroc_epoch val_psnr valAccuracy "
    "val_bleu val_recall@5 val_r2 val_rougeL",
    "min": "val_loss val_dice_loss val/iou_loss val_top1_error val_acc_err val_rmse valLoss val_wer val_ppl "
    "loss/val val_fid",
    None: "val_score val_metric val_acc_gap val_neg_loss val_depth_map_mse val_elbo val_accumulated _ val_1-dice "
    "val_fpr_at_95_recall",
}


@pytest.mark.parametrize(("name", "mode"), [(name, mode) for mode, names in NAMES.items() for name in names.split()])
def test_a_name_tells_the_direction_only_if_it_leaves_no_doubt(name, mode):
    assert mode_from_name(name) == mode


def logging_as(name, metric=None):
    class Logging(Toy):
        def __init__(self):
            super().__init__(lr=0.003)
            self.metric, self.values = metric and metric(3), []

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            if self.metric:
                self.metric.update(logits, batch[1])
            self.log(name, self.metric or -F.cross_entropy(logits, batch[1]))

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.values.append(float(self.trainer.callback_metrics[name]))

    return Logging


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize(
    ("name", "metric", "mode", "best"),
    [
        ("val_iou", None, None, max),
        ("val_score", MulticlassAccuracy, None, max),
        ("val_precision", MulticlassHammingDistance, None, min),
        ("val_score", None, "max", max),
        ("val_dice", None, "min", min),
    ],
)
def test_the_best_is_restored_in_the_direction_that_is_known(name, metric, mode, best, sanity):
    options = {"make": logging_as(name, metric), "max_epochs": 10, "num_sanity_val_steps": sanity}
    module, fitted = fit([*reg.recommended(monitor=name, mode=mode), save_all()], **options)
    assert min(module.values) < max(module.values)
    assert fitted.early_stopping_callback.best.score == best(module.values)
    resumed, _ = fit(reg.recommended(monitor=name, mode=mode), ckpt_path="checkpoints/step=36.ckpt", **options)
    assert_same(resumed, module)


def test_an_unknown_direction_is_asked_for_before_training():
    module = logging_as("val_score")()
    with pytest.raises(reg.InputError, match=r"mode: is needed.*'val_score'"):
        fit(reg.recommended(monitor="val_score"), make=lambda: module, num_sanity_val_steps=0)
    assert module.global_step == 0


def test_lightnings_default_direction_is_refused_for_a_figure_that_should_rise():
    with pytest.raises(reg.InputError, match="worst val_iou"):
        reg.EarlyStopping("val_iou")
    with pytest.raises(reg.InputError, match="worst val_score"):
        fit([reg.EarlyStopping("val_score")], make=logging_as("val_score", MulticlassAccuracy))


@pytest.mark.parametrize("name", ["val/loss", "valid_loss", "loss/val"])
def test_another_spelling_of_the_validation_loss_is_taken(name):
    module, fitted = fit(reg.recommended(), make=logging_as(name))
    assert fitted.early_stopping_callback.best.score == min(module.values)
    with pytest.raises(RuntimeError, match="`val_loss` which is not available"):
        fit(reg.recommended(), make=logging_as("val_iou"))


@pytest.mark.parametrize(
    "options",
    [
        {"limit_val_batches": 0},
        {"data": lambda: (loaders()[0], [])},
        {"data": lambda: loaders()[:1], "make": variant(validation_step=L.LightningModule.validation_step)},
        {"make": variant(validation_step=lambda *_: None, on_validation_end=lambda _: None)},
    ],
    ids=["switched off", "no batches", "no step", "nothing logged"],
)
def test_without_validation_figures_the_average_is_delivered(options):
    module, _ = fit(reg.recommended(), **options)
    assert_same(module, fit([reg.EMA()], **options)[0])


def test_it_runs_no_further_validation_step_and_leaves_no_trace_of_its_training_steps():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.sizes, self.total = 0, [], nn.Buffer(torch.zeros(()), persistent=False)

        def forward(self, x):
            self.calls += 1
            self.sizes.append(len(x))
            self.total += 1

    class Busy(Toy):
        def __init__(self):
            super().__init__()
            self.counter, self.accuracy, self.noise = Counting(), MulticlassAccuracy(3), torch.Generator()
            self.shadow = copy.deepcopy(self.net[4]).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            self.counter(batch[0])
            self.accuracy(self(batch[0]), batch[1])
            self.shadow.weight.data.lerp_(self.net[4].weight.data, 0.1)
            self.logger.log_metrics({"by hand": 1})
            return super().training_step([batch[0] + torch.rand((), generator=self.noise), batch[1]], batch_idx)

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            with Path("validated.txt").open("a") as file:
                file.write(".")

    def traces(callbacks):
        module, fitted = fit(callbacks, make=Busy, logger=L.loggers.CSVLogger("."))
        rows = Path(fitted.logger.log_dir, "metrics.csv").read_text().splitlines()
        by_hand = [row.split(",")[rows[0].split(",").index("by hand")] for row in rows].count("1")
        counter, validated = module.counter, Path("validated.txt").read_text()
        Path("validated.txt").unlink()
        return (
            module.val_losses,
            module.shadow.weight.tolist(),
            module.accuracy.update_count,
            by_hand,
            validated,
            counter.calls,
            counter.sizes,
            int(counter.total),
        )

    stack = reg.recommended()
    assert traces(stack) == traces(reg.recommended()[:3])
    assert "gap_loss" in stack[3].scores


def with_extras(self, batch, batch_idx):
    loss = F.cross_entropy(self(batch[0]), batch[1], torch.tensor([1.0, 5.0, 1.0]), label_smoothing=0.2)
    return {"loss": loss + self.net[0].weight.square().sum()}


@pytest.mark.parametrize("make", [Toy, variant(training_step=with_extras)], ids=["plain", "weights and terms"])
def test_the_gap_and_the_calibration_are_those_of_the_delivered_weights(make):
    stack = reg.recommended()
    module, _ = fit(stack, make=make, max_epochs=25)
    (train_x, train_y), (x, y) = dataset(48, 0).tensors, dataset(40, 1).tensors
    train, val = module.eval()(train_x).detach(), module(x).detach()
    gap = (train.argmax(1) == train_y).float().mean() - (val.argmax(1) == y).float().mean()
    expected = {
        "gap_loss": val_loss(module) - F.cross_entropy(train, train_y).item(),
        "gap_acc": gap.item(),
        "val_ece": multiclass_calibration_error(val.softmax(1), y, 3).item(),
    }
    assert abs(gap) > 0.01
    assert {name: stack[3].scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert stack[3].advice.verdict


def test_with_the_validation_step_too_a_positive_gap_means_that_validation_is_worse():
    monitor = reg.OverfitMonitor()
    _, fitted = fit([monitor], max_epochs=30)
    gap = monitor.scores["clean_train_acc"] - fitted.callback_metrics["val_acc"].item()
    assert monitor.scores["gap_acc"] == pytest.approx(gap)
    assert gap > 0.1


def regression(training, validation):
    def loss(self, function, batch):
        return function(self(batch[0]), batch[0][:, :3])

    return variant(
        training_step=lambda self, batch: loss(self, training, batch),
        validation_step=lambda self, batch: self.log("val_loss", loss(self, validation, batch)),
    )


def by_hand(outputs, targets):
    return (outputs - targets + torch.randn(()) / 100).abs().mean()


@pytest.mark.parametrize(
    ("training", "validation", "is_known"),
    [
        (F.mse_loss, F.mse_loss, True),
        (by_hand, by_hand, True),
        (F.mse_loss, by_hand, False),
        (F.mse_loss, lambda *pair: F.mse_loss(*pair).sqrt(), False),
    ],
)
def test_a_gap_is_given_only_between_losses_of_one_definition(training, validation, is_known):
    stack = reg.recommended()
    fit(stack, make=regression(training, validation), data=lambda: (loaders()[0], DataLoader(dataset(48, 0), 8)))
    assert stack[3].scores.get("gap_loss") == (pytest.approx(0, abs=0.005) if is_known else None)
    assert (stack[3].advice is not None) == is_known


def test_of_several_validation_loaders_the_monitored_one_is_judged():
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    x, y = dataset(30, 5).tensors
    several, alone = reg.recommended(monitor="val_loss/dataloader_idx_1"), reg.recommended()
    make = variant(validation_step=validation_step, on_validation_end=lambda _: None)
    fit(
        several,
        make=make,
        data=lambda: (loaders(shuffle=False)[0], [DataLoader(TensorDataset(x, (y + 1) % 3), 10), loaders()[1]]),
    )
    fit(alone, data=partial(loaders, shuffle=False))
    assert (several[3].scores, several[3].advice) == (alone[3].scores, alone[3].advice)


@pytest.mark.filterwarnings("ignore:The training dataset augments")
@pytest.mark.parametrize("draws_from_a_stream", [True, False])
def test_streams_rates_and_generators_of_the_users_own_are_neither_disturbed_nor_lost(draws_from_a_stream):
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + self.transforms[0].random(), y

    def data():
        rows = Noisy(*dataset(48, 0).tensors)
        rows.transforms = [np.random.default_rng(0)]
        return DataLoader(Subset(rows, range(48)), 12), loaders()[1]

    class Own(Toy):
        def __init__(self):
            super().__init__()
            self.stream, self.centre = iter(range(16)), nn.Buffer(torch.zeros(()))
            self.noise = torch.Generator(), random.Random(0), np.random.RandomState(0)

        def training_step(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] *= 0.98
            shift = torch.rand((), generator=self.noise[0]) + self.noise[1].random() + self.noise[2].rand()
            shift += self.centre + (next(self.stream) if draws_from_a_stream else 0)
            return super().training_step([batch[0] * shift, batch[1]], batch_idx)

        def on_validation_epoch_end(self):
            self.centre += 1

    module, _ = fit([*reg.recommended(), save_all()], make=Own, data=data)
    assert module.val_losses == fit([reg.EMA()], make=Own, data=data)[0].val_losses
    if not draws_from_a_stream:
        resumed, _ = fit(reg.recommended(), make=Own, data=data, seed=1, ckpt_path="checkpoints/step=8.ckpt")
        assert resumed.val_losses == module.val_losses[2:]


def features_last(self, logits, y):
    self.net[0](torch.ones(len(y), 6))
    return F.cross_entropy(logits, y)


@pytest.mark.parametrize(
    ("loss", "is_known"),
    [
        (features_last, True),
        (lambda self, logits, y: F.nll_loss(logits.log_softmax(1), y), True),
        (lambda self, logits, y: F.cross_entropy(logits.softmax(1), y), False),
        (lambda self, logits, y: F.nll_loss(logits.softmax(1), y), False),
        (lambda self, logits, y: F.cross_entropy(logits, y) + F.cross_entropy(logits * 9, y), False),
        (lambda self, logits, y: F.cross_entropy(logits @ logits.T, torch.arange(len(y))), False),
    ],
    ids=["another output last", "log-probabilities", "probabilities", "no logarithm", "two heads", "contrastive"],
)
def test_the_calibration_error_is_true_or_absent(loss, is_known):
    make = variant(validation_step=lambda self, batch: self.log("val_loss", loss(self, self(batch[0]), batch[1])))
    module, fitted = fit(reg.recommended(), make=make)
    x, y = dataset(40, 1).tensors
    true = multiclass_calibration_error(module.eval()(x).softmax(1), y, 3).item()
    assert fitted.callback_metrics.get("val_ece") == (pytest.approx(true, abs=1e-5) if is_known else None)


def test_no_callback_leaves_a_global_setting_changed():
    def settings():
        return torch._dynamo.config.get_config_copy(), torch.is_grad_enabled(), torch.get_num_threads()

    def compiled():
        module = Toy()
        module.net = torch.compile(module.net, backend="eager")
        return module

    torch._dynamo.reset()
    before = settings()
    fit(map(make_callback, CALLBACKS), make=compiled)
    assert settings() == before


@pytest.mark.parametrize("first", ["import pytorch_lightning", "from lightning_reg import EarlyStopping"])
def test_either_package_may_be_imported_first(first):
    python(
        "-c",
        f"{first}; import lightning as L, lightning_reg as reg, pytorch_lightning as pl; stop = reg.EarlyStopping(); "
        "assert pl.Trainer(callbacks=stop).early_stopping_callback is stop; "
        "assert L.Trainer(callbacks=stop).early_stopping_callback is stop",
    )
