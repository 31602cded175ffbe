"""The promises, on each module of the zoo."""

from functools import partial
from pathlib import Path

import pytest
from torch.nn import functional as F

import lightning_reg as reg
from tests.callbacks.test_changing_weights import bytes_in_tensors
from tests.toys import L, assert_same, differ, fit, trainer
from tests.zoo import modules
from tests.zoo.modules import ZOO

pytestmark = pytest.mark.filterwarnings(
    "error::lightning_reg.RegularizationWarning", "ignore:Weight decay is too small"
)
WITH_CLASSES = [kind for kind in ZOO if kind not in (modules.Gan, modules.Diffusion, modules.Forecaster)]


def stack(kind):
    return reg.recommended(monitor=getattr(kind, "monitor", None) or "val_loss")


def run(kind, callbacks, **options):
    return fit(callbacks, make=kind, data=kind.data, **{"max_epochs": 6} | options)


def every_epoch():
    return L.callbacks.ModelCheckpoint("epochs", "{epoch}", save_top_k=-1)


@pytest.mark.parametrize("kind", ZOO)
def test_trains_as_without_us_delivers_what_was_scored_and_resumes_bit_for_bit(kind):
    module, fitted = run(kind, [*stack(kind), every_epoch()])
    optimizers = [optimizer.state_dict()["state"] for optimizer in fitted.optimizers]
    assert_same(optimizers, [optimizer.state_dict()["state"] for optimizer in run(kind, [])[1].optimizers])
    stopper = fitted.early_stopping_callback
    if len(kind.data()) == 2:
        for again, path in ((module, None), (kind(), fitted.checkpoint_callback.best_model_path)):
            scores = trainer().validate(again, kind.data()[1], ckpt_path=path, verbose=False)[0]
            assert scores[stopper.monitor] == pytest.approx(stopper.best.score, abs=1e-6)
    else:
        assert_same(module, run(kind, [reg.EMA()])[0])
    for epoch in (0, 3):
        assert_same(run(kind, stack(kind), seed=1, ckpt_path=f"epochs/epoch={epoch}.ckpt")[0], module)


@pytest.mark.parametrize("kind", WITH_CLASSES)
def test_smoothing_is_torchs_own_wherever_the_loss_is(kind, monkeypatch):
    ours, _ = run(kind, [reg.LabelSmoothing()], max_epochs=1)
    assert differ(ours, run(kind, [], max_epochs=1)[0])
    if kind is not modules.MeasuredClassifier:  # with class weights the definitions differ
        smoothed = partial(F.cross_entropy, label_smoothing=0.1)
        for name in ("cross_entropy", "nll_loss"):
            monkeypatch.setattr(F, name, lambda *pair, **more: smoothed(*pair, **more | {"label_smoothing": 0.1}))
        assert_same(ours, run(kind, [], max_epochs=1)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (modules.LoraClassifier, [reg.LabelSmoothing, partial(reg.DropoutSchedule, 0.2), reg.StochasticDepth, reg.SAM]),
        (modules.Segmenter, [reg.Mix, reg.LabelSmoothing, reg.StochasticDepth, partial(reg.SWA, 1)]),
        (modules.MeasuredClassifier, [reg.Mix, reg.LabelSmoothing, reg.SAM, partial(reg.SWA, 1)]),
        (modules.Gan, [partial(reg.SWA, 1), partial(reg.WeightPenalty, l2=0.01)]),
        (modules.Diffusion, [partial(reg.DropoutSchedule, 0.2), partial(reg.SWA, 1), reg.SAM]),
        (modules.MeanTeacher, [reg.Mix, reg.LabelSmoothing, reg.StochasticDepth, partial(reg.DropoutSchedule, 0.2)]),
        (modules.Forecaster, [partial(reg.Mix, target_key="1.0"), partial(reg.DropoutSchedule, 0.3)]),
        (modules.NodeClassifier, [reg.LabelSmoothing, partial(reg.DropoutSchedule, 0.5), reg.SAM]),
    ],
)
def test_with_the_methods_that_suit_it_it_still_resumes_bit_for_bit(kind, more):
    def callbacks():
        return [*stack(kind), *(make() for make in more)]

    module, _ = run(kind, [*callbacks(), every_epoch()], max_epochs=4)
    assert differ(module, run(kind, stack(kind), max_epochs=4)[0])
    assert_same(run(kind, callbacks(), max_epochs=4, seed=1, ckpt_path="epochs/epoch=1.ckpt")[0], module)


def test_under_lora_memory_and_checkpoints_follow_the_trainable_weights():
    class Measuring(L.Callback):
        def on_validation_end(self, *_):
            held.append(bytes_in_tensors())

    module, held = modules.LoraClassifier(width=384), []
    trainable = sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
    before = bytes_in_tensors()
    fit([*reg.recommended(3), Measuring(), every_epoch()], make=lambda: module, data=module.data, max_epochs=2)
    assert sum(weight.nbytes for weight in module.parameters()) > 400 * trainable
    assert max(held) - before < 12 * trainable
    assert Path("epochs/epoch=1.ckpt").stat().st_size < 10 * trainable
