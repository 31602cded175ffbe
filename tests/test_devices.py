"""What matters on a GPU. Where a test can also run on the CPU it does, which keeps the test itself right."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_reg as reg
from tests.callbacks.test_exact_resume import classifier, images
from tests.commands import run
from tests.runs.test_prediction import KINDS
from tests.toys import CALLBACKS, Toy, assert_same, fit, make_callback, net, save_all, val_loss

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
APPLES = pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="needs Apple silicon"))
every_device = pytest.mark.parametrize("device", DEVICES)


class DuringSteps(L.Callback):
    """Holds a context around the second step, and the keeper's work before and after it."""

    def __init__(self, enter, leave):
        self.enter, self.leave = enter, leave

    def on_train_batch_end(self, trainer, *args):
        {1: self.enter, 2: self.leave}.get(trainer.global_step, lambda: None)()


class Fused(Toy):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05, fused=True)


def test_steps_under_a_grad_scaler_never_read_a_tensors_value():
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
                reads.append(operation)
            return operation(*args, **kwargs or {})

    def count(names):
        watch = Watch()
        during = DuringSteps(watch.__enter__, partial(watch.__exit__, None, None, None))
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
        reads.clear()
        fit([during, *map(make_callback, names)], make=Fused, plugins=scaler)
        return len(reads)

    # The others draw, and check labels, on the host, which a CPU cannot tell from the device.
    assert count(set(CALLBACKS) - {"Mix", "LabelSmoothing", "StochasticDepth"}) == count([])


def on(device, precision="32-true"):
    """A Trainer's arguments. On a CPU, Lightning would put bfloat16 in the place of float16 and its GradScaler."""
    if precision != "16-mixed":
        return {"accelerator": device, "devices": 1, "precision": precision}
    scaler = torch.amp.GradScaler(device, init_scale=128.0)
    return {"accelerator": device, "devices": 1, "plugins": MixedPrecision(precision, device, scaler)}


@every_device
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_what_was_scored_is_delivered(device, precision):
    module, _ = fit(map(make_callback, CALLBACKS), make=Fused, **on(device, precision))
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-5 if precision == "32-true" else 2e-2)


@every_device
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_an_overflow_in_float16_is_not_averaged(device, optimizer):
    class Overflowing(reg.LitClassifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (torch.inf if batch_idx == 1 else 1)

    ema = reg.EMA()
    module, _ = fit([ema], make=lambda: Overflowing(net(), 3, optimizer=optimizer), **on(device, "16-mixed"))
    assert ema.count == 4 * 3
    assert all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "optimizer"), [("32-true", "adamw"), ("16-mixed", "adamw"), ("32-true", "muon")])
def test_nothing_in_a_step_synchronises(precision, optimizer):
    during = DuringSteps(*(partial(torch.cuda.set_sync_debug_mode, mode) for mode in ("error", "default")))
    callbacks = [
        reg.StochasticDepth(0.5, blocks="model.features.2"),
        reg.WeightPenalty(l1=0.01 * (optimizer == "adamw"), l2=0.01),
        *map(make_callback, set(CALLBACKS) - {"StochasticDepth", "WeightPenalty"}),
    ]
    try:
        fit([during, *callbacks], make=partial(classifier, optimizer=optimizer), data=images, **on("cuda", precision))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_device
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_run_resumes(device, precision):
    unbroken, _ = fit([*map(make_callback, CALLBACKS), save_all()], **on(device, precision))
    resumed, _ = fit(
        map(make_callback, CALLBACKS), seed=1, ckpt_path="checkpoints/step=8.ckpt", **on(device, precision)
    )
    assert_same(resumed, unbroken, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", [*DEVICES, APPLES])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_trains_and_predicts_as_the_cpu_does(device, kind):
    make, suffix, settings = KINDS[kind]
    path = make(kind + suffix)
    run(*settings, f"data.path={path}", f"trainer.accelerator={device}", "trainer.devices=1")
    there, here = (reg.load("run", device=name).predict(path) for name in (device, "cpu"))
    field = "prediction" if kind == "regression" else "probabilities"
    assert getattr(there, field) == pytest.approx(getattr(here, field), abs=2e-2)  # convolutions there use TF32
