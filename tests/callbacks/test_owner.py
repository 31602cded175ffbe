"""What was scored is what you get."""

import itertools

import pytest
import torch

import lightning_reg as reg
from lightning_reg.engine.checks import check_company
from tests.toys import L, Record, Toy, assert_same, differ, fit, loaders, save_all, trainer, val_loss, weights


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("interval", [1.0, 0.5])
def test_best_score_module_and_checkpoint_agree(order, weights_only, interval):
    saver = L.callbacks.ModelCheckpoint("best", monitor="val_loss", save_weights_only=weights_only)
    callbacks = [reg.EMA(0.8), reg.EarlyStopping(patience=3), saver]
    module, fitted = fit([callbacks[i] for i in order], max_epochs=30, val_check_interval=interval)
    best = min(module.val_losses)
    assert module.val_losses[-1] > best + 1e-3
    assert val_loss(module) == pytest.approx(best, abs=1e-6)
    assert_same(Toy.load_from_checkpoint(saver.best_model_path, weights_only=True), module)
    for call, path in itertools.product((fitted.validate, fitted.test), (None, "best")):
        assert call(module, loaders()[1], ckpt_path=path, verbose=False)[0]["val_loss"] == pytest.approx(best, abs=1e-6)


def test_all_of_validation_sees_one_set_of_weights_and_training_the_live_ones():
    hooks = (
        "on_validation_start",
        "on_validation_epoch_end",
        "on_validation_end",
        "on_train_batch_start",
        "on_train_epoch_end",
    )
    *validation, batch_start, epoch_end = records = [Record(hook) for hook in hooks]
    fit([*records, reg.EMA(0.8)], val_check_interval=0.5)
    *_, plain_start, plain_end = plain = [Record(hook) for hook in hooks]
    fit(plain, val_check_interval=0.5)
    for other in validation[1:]:
        assert_same(other.seen, validation[0].seen)
    assert_same([batch_start.seen, epoch_end.seen], [plain_start.seen, plain_end.seen])
    assert not torch.equal(validation[0].seen[0]["net.0.weight"], plain[0].seen[0]["net.0.weight"])


@pytest.mark.parametrize(
    "make_saver",
    [
        lambda: L.callbacks.OnExceptionCheckpoint(".", "failed"),
        lambda: L.callbacks.ModelCheckpoint(".", "failed", save_on_exception=True),
    ],
)
def test_an_exception_in_validation_does_not_exchange_the_weights(make_saver):
    class Failing(Toy):
        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                raise RuntimeError("failed")

    live, shown = Record("on_train_batch_end"), Record("on_validation_start")
    module = Failing()
    with pytest.raises(RuntimeError, match="failed"):
        trainer([make_saver(), reg.EMA(0.8), live, shown]).fit(module, *loaders())
    checkpoint = torch.load("failed.ckpt", weights_only=True)
    assert_same(module, live.seen[-1])
    assert_same(dict(checkpoint["state_dict"]), shown.seen[-1])
    assert_same(checkpoint["lightning_reg"]["live_weights"], live.seen[-1])


def test_after_the_fit_the_modules_own_weights_are_the_truth():
    module, fitted = fit([reg.EMA(0.8), reg.EarlyStopping()])
    with torch.no_grad():
        module.net[0].weight.mul_(0.5)
    edited = weights(module)
    assert fitted.validate(module, loaders()[1], verbose=False)[0]["val_loss"] == pytest.approx(
        val_loss(module), abs=1e-6
    )
    fitted.save_checkpoint("edited.ckpt")
    assert_same(Toy.load_from_checkpoint("edited.ckpt"), edited)
    first = Record("on_train_batch_start")
    fit([reg.EMA(0.8), reg.EarlyStopping(), first], ckpt_path="edited.ckpt", max_epochs=5)
    assert_same(first.seen[0], edited)


def test_a_checkpoint_saved_after_the_fit_holds_the_delivered_weights_and_resumes_the_live_ones():
    def callbacks():
        return [reg.EMA(0.8), reg.EarlyStopping(patience=100), reg.ExactResume()]

    module, fitted = fit(callbacks(), max_epochs=3)
    torch.rand(5)
    fitted.save_checkpoint("after.ckpt")
    assert_same(Toy.load_from_checkpoint("after.ckpt"), module)
    resumed, unbroken = (fit(callbacks(), max_epochs=6, ckpt_path=path)[0] for path in ("after.ckpt", None))
    assert resumed.val_losses == unbroken.val_losses[3:]


def test_a_second_fit_starts_from_the_delivered_weights():
    first = Record("on_train_batch_start")
    module, fitted = fit([reg.EMA(0.8), first], max_epochs=2)
    delivered = weights(module)
    fitted.fit_loop.max_epochs = 3
    fitted.fit(module, *loaders())
    assert_same(first.seen[8], delivered)
    assert val_loss(module) == pytest.approx(module.val_losses[-1], abs=1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_swa_is_evaluated_ahead_of_ema_in_any_order(order):
    both, _ = fit([reg.EMA(0.8), reg.SWA(0.5)][::order])
    assert_same(both, fit([reg.SWA(0.5)])[0])
    assert both.val_losses[:2] == fit([reg.EMA(0.8)])[0].val_losses[:2]


@pytest.mark.parametrize(("name", "arguments"), [("EMAWeightAveraging", []), ("StochasticWeightAveraging", [0.1])])
def test_lightnings_averagers_are_refused(name, arguments):
    if not hasattr(L.callbacks, name):
        pytest.skip("new in Lightning 2.6")
    with pytest.raises(reg.InputError, match=r"Lightning's .*Averaging swaps weights"):
        fit([getattr(L.callbacks, name)(*arguments), reg.EarlyStopping()])


def test_a_strategy_that_hides_the_weights_is_refused_by_name():
    fitted = trainer()
    fitted._accelerator_connector.strategy = L.strategies.FSDPStrategy()
    with pytest.raises(reg.InputError, match="EMA does not work under FSDPStrategy"):
        check_company(fitted, [reg.EMA()])
    check_company(fitted, [reg.LabelSmoothing(3)])


def test_a_newer_checkpoint_is_refused():
    fit([reg.EMA(), save_all()], max_epochs=1)
    checkpoint = torch.load("checkpoints/step=4.ckpt")
    checkpoint["lightning_reg"]["format_version"] += 1
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(reg.InputError, match="Upgrade lightning-reg"):
        fit([reg.EMA()], ckpt_path="newer.ckpt")


def test_only_one_copy_of_the_weights_is_held_between_validations():
    class Counting(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            self.swapped_out = trainer.callbacks[0].owner._live
            self.held = sum(tensor.nbytes for tensor in ema.average().values())

    ema, counting = reg.EMA(), Counting()
    module, _ = fit([ema, counting])
    assert counting.swapped_out is None
    assert counting.held == sum(t.nbytes for t in module.state_dict().values() if t.is_floating_point())
    assert differ(module, fit()[0])
