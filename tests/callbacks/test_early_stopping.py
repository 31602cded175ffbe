import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_reg as reg
from tests.toys import L, Record, Toy, assert_same, fit, save_all, val_loss


def scripted(losses):
    """A module whose validation loss is the next of `losses`, and whose buffer says which check it has reached."""

    class Scripted(Toy):
        def __init__(self):
            super().__init__()
            self.register_buffer("check", torch.tensor(-1))

        def on_validation_start(self):
            self.check += not self.trainer.sanity_checking

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", losses[min(self.check, len(losses) - 1)])

    return Scripted


def checks_and_restored(losses, stopper, **options):
    module, _ = fit([stopper], make=scripted(losses), **{"max_epochs": len(losses)} | options)
    return len(module.val_losses), int(module.check)


def test_the_textbook_curve_stops_after_the_11th_check_and_restores_the_8th():
    losses = [1.50, 1.20, 0.95, 0.78, 0.66, 0.59, 0.55, 0.54, 0.555, 0.561, 0.572, 0.1, 0.1]
    stopper = reg.EarlyStopping(patience=3)
    assert checks_and_restored(losses, stopper) == (11, 7)
    assert (stopper.best.epoch, stopper.best.score) == (7, pytest.approx(0.54))


@pytest.mark.parametrize("ending", [{"max_epochs": 4}, {"max_steps": 14}, {"max_steps": 16}, {"max_time": {"days": 1}}])
def test_restores_on_every_ending(ending):
    class RunOutOfTime(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            for timer in (
                c for c in trainer.callbacks if isinstance(c, L.callbacks.Timer) and trainer.global_step == 9
            ):
                timer._offset = 10**6

    module, fitted = fit(
        [RunOutOfTime(), reg.EarlyStopping(patience=10)], make=scripted([3.0, 1.0, 2.0, 2.5]), **ending
    )
    assert module.check == 1
    assert fitted.global_step == {"max_time": 10, "max_epochs": 16}.get(*ending, *ending.values())


def test_min_delta_governs_patience_alone():
    assert checks_and_restored([1.0, 0.99, 0.98, 0.1], reg.EarlyStopping(patience=2, min_delta=0.1)) == (3, 2)


def test_max_mode_and_no_restore():
    assert checks_and_restored([1.0, 3.0, 2.0], reg.EarlyStopping(mode="max")) == (3, 1)
    assert checks_and_restored([1.0, 3.0, 2.0], reg.EarlyStopping(restore_best=False)) == (3, 2)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_score_that_is_not_finite_is_never_best(bad):
    assert checks_and_restored([2.0, 1.0, bad, 0.5], reg.EarlyStopping()) == (3, 1)
    assert checks_and_restored([bad, 2.0, 3.0], reg.EarlyStopping(check_finite=False)) == (3, 1)


def test_a_recovery_cancels_a_stop_that_min_epochs_held_back():
    losses = [1.0, 2.0, 0.9, 0.8, 0.7, 0.6, 0.65, 0.1]
    assert checks_and_restored(losses, reg.EarlyStopping(patience=1), min_epochs=4) == (7, 5)
    assert checks_and_restored([1.0, 2.0, 2.0, 2.0, 0.1], reg.EarlyStopping(patience=1), min_epochs=4) == (4, 0)


@pytest.mark.parametrize("interval", [1.0, 0.5])
def test_a_stopped_run_takes_no_further_step_unless_patience_is_raised(interval):
    options = {"make": scripted([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), "val_check_interval": interval, "max_epochs": 6}
    module, fitted = fit([reg.EarlyStopping(patience=2), save_all()], **options)
    path = fitted.checkpoint_callback.best_model_path
    resumed, again = fit([reg.EarlyStopping(patience=2)], ckpt_path=path, **options)
    assert again.global_step == fitted.global_step
    assert_same(resumed, module)
    resumed, _ = fit([reg.EarlyStopping(patience=4)], ckpt_path=path, **options)
    assert (resumed.val_losses, resumed.check) == ([4.0, 5.0], 0)


def test_the_weights_kept_are_those_of_the_check_even_when_patience_is_counted_later():
    scored = Record("on_validation_end")
    module, _ = fit([reg.EarlyStopping(check_on_train_epoch_end=True), scored], val_check_interval=3)
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-6)


def test_a_missing_metric_is_an_error_unless_not_strict():
    with pytest.raises(RuntimeError, match="`val_los` which is not available"):
        fit([reg.EarlyStopping("val_los")])
    assert_same(fit([reg.EarlyStopping("val_los", strict=False)])[0], fit()[0])


def test_two_that_restore_are_refused():
    with pytest.raises(reg.InputError, match="restore_best=False"):
        fit([reg.EarlyStopping(), reg.EarlyStopping("val_acc", mode="max")])


@settings(max_examples=40)
@given(
    losses=st.lists(st.sampled_from([0.1, 0.5, 0.55, 0.6, 1.0, 3.0, math.nan]), min_size=6, max_size=6),
    arguments=st.fixed_dictionaries(
        {"patience": st.integers(0, 3), "mode": st.sampled_from(["min", "max"])},
        optional={
            "min_delta": st.just(0.07),
            "stopping_threshold": st.just(0.3),
            "divergence_threshold": st.just(2.0),
            "check_finite": st.just(False),
        },
    ),
    options=st.sampled_from([{}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}]),
)
def test_stops_where_lightnings_own_does(losses, arguments, options):
    outcomes = []
    for kind in (L.callbacks.EarlyStopping, reg.EarlyStopping):
        stopper = kind("val_loss", **arguments)
        _, fitted = fit(
            [stopper], make=scripted(losses), max_epochs=6, limit_train_batches=2 + 2 * bool(options), **options
        )
        reason = stopper.stopping_reason if hasattr(L.callbacks.early_stopping, "EarlyStoppingReason") else "not in 2.5"
        outcomes.append((fitted.global_step, stopper.stopped_epoch, reason, float(stopper.best_score)))
    assert outcomes[0] == outcomes[1]


def test_the_worst_accuracy_is_never_restored():
    with pytest.raises(reg.InputError, match="worst val_acc"):
        reg.EarlyStopping("val_acc")
    assert reg.recommended(monitor="val_acc")[1].mode == "max"
