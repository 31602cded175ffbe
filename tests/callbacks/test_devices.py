"""What matters on a GPU. The first test needs none."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_reg as reg
from tests.callbacks.test_exact_resume import classifier, images
from tests.toys import CALLBACKS, Toy, assert_same, fit, make_callback, save_all, val_loss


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


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_what_was_scored_is_delivered_on_a_gpu(precision):
    module, _ = fit(map(make_callback, CALLBACKS), make=Fused, accelerator="cuda", devices=1, precision=precision)
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-5 if precision == "32-true" else 2e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_nothing_in_a_step_synchronises(precision):
    during = DuringSteps(*(partial(torch.cuda.set_sync_debug_mode, mode) for mode in ("error", "default")))
    callbacks = [
        reg.StochasticDepth(0.5, blocks="model.features.2"),
        *map(make_callback, set(CALLBACKS) - {"StochasticDepth"}),
    ]
    try:
        fit([during, *callbacks], make=classifier, data=images, accelerator="cuda", devices=1, precision=precision)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_a_run_resumes_on_a_gpu():
    run = partial(fit, accelerator="cuda", devices=1)
    unbroken, _ = run([*map(make_callback, CALLBACKS), save_all()])
    resumed, _ = run(map(make_callback, CALLBACKS), seed=1, ckpt_path="checkpoints/step=8.ckpt")
    assert_same(resumed, unbroken, rtol=0, atol=1e-4)
