"""A user's own regulariser, and the strengths of all of them."""

import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy

import lightning_reg as reg
from tests.toys import L, Toy, assert_same, differ, fit, loaders, save_all, variant

CLOSE = {"rtol": 0, "atol": 1e-5}


def negative_entropy(logits):
    return (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


class Confidence(reg.Regularizer):
    weight = reg.Strength(0.5)

    def loss(self, step):
        return self.weight * negative_entropy(step.outputs)


class Descending(Toy):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def by_hand(weight):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]) + weight(self) * negative_entropy(logits)

    return variant(Descending, training_step=training_step)


@pytest.mark.parametrize("others", [[], [reg.SAM], [reg.SAM, reg.Mix, reg.LabelSmoothing, reg.EMA]])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_added_term_trains_as_it_does_in_the_step(others, accumulate):
    run = partial(fit, accumulate_grad_batches=accumulate)
    expected, _ = run([make() for make in others], make=by_hand(lambda _: 0.5))
    assert_same(run([Confidence(), *(make() for make in others)], make=Descending)[0], expected, **CLOSE)
    assert differ(expected, run([make() for make in others], make=Descending)[0])


@pytest.mark.parametrize("order", [1, -1])
def test_a_term_that_a_plain_callback_adds_counts_beside_sam(order):
    class Wrapping(L.Callback):
        def on_train_start(self, trainer, module):
            step = module.training_step
            module.training_step = lambda *batch: step(*batch) + module.net[0].weight.square().sum()

    class OnGradients(L.Callback):
        def on_after_backward(self, trainer, module):
            module.net[0].weight.grad += 2 * module.net[0].weight.detach()

    def training_step(self, batch, batch_idx):
        return Toy.training_step(self, batch, batch_idx) + self.net[0].weight.square().sum()

    expected, _ = fit([reg.SAM()], make=variant(Descending, training_step=training_step))
    for adding in (Wrapping, OnGradients):
        assert_same(fit([adding(), reg.SAM()][::order], make=Descending)[0], expected, **CLOSE)


def logged(trainer, name):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name] and not row["epoch"]]


def test_a_schedule_moves_the_strength_and_that_is_what_is_logged():
    options = {"logger": L.loggers.CSVLogger("."), "log_every_n_steps": 1}
    callback = Confidence(weight=2, schedule="ramp_up")
    module, fitted = fit([callback], make=Descending, **options)
    assert_same(module, fit(make=by_hand(lambda self: 2 * (self.global_step + 0.5) / 16))[0], **CLOSE)
    assert logged(fitted, "reg/confidence_weight") == pytest.approx([2 * (step + 0.5) / 16 for step in range(16)])
    assert callback.weight == 2


@pytest.mark.parametrize(
    ("make", "name", "label"),
    [
        (reg.Mix, "p", "mix_p"),
        (reg.LabelSmoothing, "epsilon", "label_smoothing"),
        (partial(reg.DropoutSchedule, 0.5), "rate", "dropout"),
        (reg.SAM, "rho", "sam_rho"),
        (partial(reg.WeightPenalty, l2=0.1), "l2", None),
        (Confidence, "weight", "confidence_weight"),
    ],
)
def test_a_strength_that_is_set_during_the_fit_acts_is_logged_and_is_resumed(make, name, label):
    class Easing(L.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.global_step == 4:
                setattr(trainer.callbacks[1], name, 0.01)

    stack = [make(), reg.ExactResume(), Easing(), save_all()]
    module, fitted = fit(stack, logger=L.loggers.CSVLogger("."), log_every_n_steps=1)
    assert module.val_losses[0] == (unchanged := fit([make()])[0]).val_losses[0]
    assert differ(module, unchanged)
    assert logged(fitted, f"reg/{label or name}") == pytest.approx([getattr(make(), name)] * 4 + [0.01] * 12)
    assert_same(fit([make(), reg.ExactResume()], seed=1, ckpt_path="checkpoints/step=8.ckpt")[0], module)
    given = make()
    setattr(given, name, 0.02)
    fit([given, reg.ExactResume()], ckpt_path="checkpoints/step=8.ckpt")
    assert getattr(given, name) == 0.02


def test_a_further_pass_has_gradients_and_no_side_effects():
    class Agreement(reg.Regularizer):
        weight = reg.Strength(1.0)

        def loss(self, step):
            return self.weight * F.mse_loss(step.outputs, step.again().outputs)

    class Measuring(Toy):
        def __init__(self):
            super().__init__(dropout=0.5)
            self.accuracy, self.steps = MulticlassAccuracy(3), []

        def training_step(self, batch, batch_idx):
            self.steps.append(batch_idx)
            self.log("logged_steps", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
            logits = self(batch.pop(0))
            self.accuracy(logits, batch[0])
            return F.cross_entropy(logits, batch[0])

    class ByHand(Measuring):
        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, self(batch[0]))

    module, fitted = fit([Agreement()], make=Measuring, max_steps=3)
    assert_same(list(module.parameters()), list(fit(make=ByHand, max_steps=3)[0].parameters()), **CLOSE)
    module, fitted = fit([Agreement(), reg.SAM()], make=Measuring, max_epochs=1)
    counts = (module.accuracy.update_count, module.net[1].branch[1].num_batches_tracked, len(module.steps))
    assert (*counts, fitted.callback_metrics["logged_steps"]) == (4, 4, 4, 4)


def test_the_average_can_teach():
    class SelfDistillation(reg.Regularizer):
        def loss(self, step):
            with step.untraced(), reg.averaged(step.module):
                taught = step.module(step.inputs)
            return F.mse_loss(step.outputs, taught)

    module, _ = fit([SelfDistillation(), reg.EMA(0.9)])
    assert module.net[1].branch[1].num_batches_tracked == 16
    assert differ(module, fit([reg.EMA(0.9)])[0])


def test_mistakes_are_named():
    with pytest.raises(reg.InputError, match=r"wieght: unknown setting. Did you mean 'weight'"):
        Confidence(wieght=1)
    with pytest.raises(reg.InputError, match="p: should be at least 0 and at most 1, got 2"):
        reg.Mix().p = 2
    with pytest.raises(reg.InputError, match=r"no phase 'los'. Did you mean 'loss'"):
        type("Misplaced", (reg.Regularizer,), {"phase": "los"})
    with pytest.raises(reg.InputError, match=r"should return one number, got the shape \(12,\)"):
        fit([type("Unreduced", (reg.Regularizer,), {"loss": lambda self, step: step.outputs.sum(1)})()])
    with pytest.raises(reg.InputError, match="needs automatic optimisation"):
        fit([Confidence()], make=variant(automatic_optimization=False))


def test_it_can_be_tuned_and_ablated():
    own = {"module": Toy, "data": loaders(count=400), "jobs": 1}
    recipe = {"regularize": {"mine": Confidence(weight=100), "ema": {}}, "trainer": {"max_epochs": 3}}
    tuned = reg.tune(recipe, "regularize.mine.weight", refine=False, **own)
    assert [row["regularize.mine.weight"] for row in tuned.rows] == [0.005, 0.05, 0.5, 5, 50]
    assert tuned.best["regularize.mine.weight"] < 5
    rows = reg.ablate(recipe, 4, metric="val_loss", **own).rows
    assert next(row["verdict"] for row in rows if row.get("effect of") == "mine") == "hurts"
