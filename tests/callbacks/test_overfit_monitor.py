from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from timm.utils import AverageMeter
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional.classification import multiclass_calibration_error

import lightning_reg as reg
from lightning_reg.diagnostics.advice import advise
from tests.toys import Toy, assert_same, dataset, fit, loaders, val_loss


def clean_loss(module):
    x, y = dataset(48, 0).tensors
    return F.cross_entropy(module.eval()(x), y).item()


@pytest.mark.parametrize(
    "data", [loaders, lambda: (DataLoader(list(loaders()[0]), None), loaders()[1])], ids=["loader", "iterable"]
)
def test_the_gap_is_measured_on_clean_data_with_the_delivered_weights(data):
    monitor = reg.OverfitMonitor()
    module, _ = fit([reg.Mix(3, 5), reg.EMA(), reg.EarlyStopping(patience=99), monitor], data=data, max_epochs=1)
    assert monitor.scores["clean_train_loss"] == pytest.approx(clean_loss(module), abs=1e-6)
    assert monitor.scores["gap_loss"] == pytest.approx(val_loss(module) - clean_loss(module), abs=1e-6)
    matrices = torch.cat([weight.flatten() for weight in module.parameters() if weight.ndim == 2])
    assert monitor.scores["weight_norm"] == pytest.approx(matrices.norm().item())
    x, y = dataset(40, 1).tensors
    assert monitor.scores["val_ece"] == pytest.approx(
        multiclass_calibration_error(module(x).softmax(1), y, 3).item(), abs=1e-6
    )


def test_a_modules_metrics_and_lists_never_see_the_extra_batches():
    class Keeping(Toy):
        def __init__(self):
            super().__init__()
            self.accuracy, self.outputs, self.logged = MulticlassAccuracy(3), [], []

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.outputs.append(len(batch[1]))
            self.accuracy(self(batch[0]), batch[1])
            self.log("val_recall", self.accuracy)

        def on_validation_end(self):
            self.logged.append(self.trainer.callback_metrics["val_recall"].item())

    monitor = reg.OverfitMonitor(every_n_checks=1)
    watched, plain = fit([monitor], make=Keeping)[0], fit(make=Keeping)[0]
    assert (watched.outputs, watched.logged) == (plain.outputs, plain.logged)
    assert_same(watched, plain)
    x, y = dataset(48, 0).tensors
    assert monitor.scores["clean_train_recall"] == pytest.approx(MulticlassAccuracy(3)(watched.eval()(x), y).item())


def test_it_scores_three_samples_for_each_hundred_trained():
    module, scored = Toy(), []
    module.net.register_forward_hook(
        lambda net, x, y: scored.append(len(y)) if not net.training and len(y) == 12 else None
    )
    fit([reg.OverfitMonitor(samples=12)], make=lambda: module, max_epochs=50)
    assert 0.02 < (sum(scored) - 2 * 12) / (50 * 48) <= 0.03  # beside the first check and the delivered weights


def test_a_dataset_that_augments_is_pointed_out():
    class Augmenting(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + torch.randn(6), y

    def data():
        return DataLoader(Augmenting(*dataset(48, 0).tensors), 12), loaders()[1]

    with pytest.warns(reg.RegularizationWarning, match="clean_loader"):
        fit([reg.OverfitMonitor()], data=data)
    monitor = reg.OverfitMonitor(clean_loader=loaders()[0])
    module, _ = fit([monitor], data=data)
    assert monitor.scores["clean_train_loss"] == pytest.approx(clean_loss(module), abs=1e-6)


@pytest.mark.parametrize(
    ("verdict", "per_class", "net", "options"),
    [("regularise more", 4, 256, {"weight_decay": 0}), ("regularise less", 60, 1, {}), ("sound", None, 64, {})],
)
def test_advice_on_digits(verdict, per_class, net, options):
    monitor = reg.OverfitMonitor()
    data = partial(
        reg.ImageDataModule,
        "digits",
        per_class=per_class and per_class * 3,
        val_fraction=0.7 if per_class == 4 else 0.2,
        batch_size=256,
    )

    def make():
        return reg.LitClassifier(
            nn.Sequential(nn.Flatten(), nn.Linear(64, net), nn.ReLU(), nn.Linear(net, 10)), 10, lr=0.02, **options
        )

    fit([monitor], make=make, data=data, max_epochs=20)
    assert monitor.advice.verdict == verdict, monitor.advice


def test_a_loss_that_is_still_falling_asks_for_a_longer_run():
    scores = {"loss": 1.0, "acc": 0.6}
    assert advise(scores, scores, [2.0, 1.6, 1.3, 1.0], 0.9, 500).verdict == "train longer"
    assert advise(scores, scores, [2.0, 1.0, 1.0, 1.0], 0.9, 500).verdict == "regularise less"


def test_without_validation_it_is_refused():
    with pytest.raises(reg.InputError, match="no validation"):
        fit([reg.OverfitMonitor()], limit_val_batches=0)


def test_meters_and_nested_state_never_see_the_extra_batches():
    class Metering(Toy):
        def __init__(self):
            super().__init__()
            self.meter, self.metrics, self.nested = AverageMeter(), {"val": MeanMetric()}, [[], deque(), np.zeros(1)]

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.meter.update(1)
            self.metrics["val"].update(1)
            self.nested[0].append(1)
            self.nested[1].append(1)
            self.nested[2] += 1

    module, _ = fit([reg.OverfitMonitor(every_n_checks=1)], make=Metering)
    assert {module.meter.count, module.metrics["val"].update_count, *map(sum, module.nested)} == {10}


def test_augmentation_that_asks_the_trainer_stays_off_and_percentages_are_understood():
    class Asking(Toy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]]

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
            self.log("val_accuracy", 100 * (self(batch[0]).argmax(1) == batch[1]).float().mean())

    monitor = reg.OverfitMonitor()
    module, _ = fit([monitor], make=Asking)
    assert monitor.scores["clean_train_loss"] == pytest.approx(clean_loss(module), abs=1e-6)
    assert f"{1 - monitor.scores['clean_train_acc'] / 100:.1%}" in monitor.advice.reason


class LogsAtTheEnd(Toy):
    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.log("val_loss", 1.0)


class NeedsOtherBatches(Toy):
    def validation_step(self, batch, batch_idx):
        super().validation_step([batch[0].view(20, 6), batch[1]], batch_idx)


@pytest.mark.parametrize("make", [LogsAtTheEnd, NeedsOtherBatches])
def test_a_module_that_cannot_be_scored_trains_on_with_one_warning(make):
    with pytest.warns(reg.RegularizationWarning, match="cannot measure the gap") as caught:
        module, _ = fit([reg.OverfitMonitor(every_n_checks=1)], make=make)
    assert sum(warning.category is reg.RegularizationWarning for warning in caught) == 1
    assert_same(module, fit(make=make)[0])
