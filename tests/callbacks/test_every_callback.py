"""What every callback must do. A new one joins by being exported."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_reg as reg
from tests.toys import CALLBACKS, L, Toy, assert_same, differ, fit, loaders, make_callback, save_all, trainer, val_loss

every = pytest.mark.parametrize("name", CALLBACKS)
OBSERVERS = ("ExactResume", "OverfitMonitor")


def with_resume(name):
    return [make_callback(each) for each in {name, "ExactResume"}]


def test_the_suite_finds_the_callbacks():
    assert {"EMA", "SWA", "Mix", "SAM", "EarlyStopping", *OBSERVERS} < set(CALLBACKS)


@every
def test_trains_and_changes_the_outcome_unless_it_only_observes(name):
    plain, _ = fit(max_epochs=16)
    module, _ = fit([make_callback(name)], max_epochs=16)
    torch.manual_seed(0)
    assert val_loss(module) < val_loss(Toy())
    assert differ(module, plain) == (name not in OBSERVERS)


@every
def test_leaves_the_module_as_it_found_it(name):
    module, _ = fit([make_callback(name)])
    fresh = Toy()
    assert repr(module) == repr(fresh)
    for layer, twin in zip(module.net.modules(), fresh.net.modules(), strict=True):
        assert vars(layer).keys() == vars(twin).keys()
        assert not layer._forward_hooks
        assert not layer._forward_pre_hooks


@every
def test_pickles_before_and_after_a_fit_and_can_be_used_again(name):
    callback = make_callback(name)
    first, fitted = fit([pickle.loads(pickle.dumps(callback))])
    pickle.loads(pickle.dumps(fitted))
    fit([callback], seed=1)
    for again in (pickle.loads(pickle.dumps(callback)), callback):
        assert_same(fit([again])[0], first)


@every
@pytest.mark.parametrize("accumulate", [1, 3])
def test_resumes_bit_for_bit_from_every_epoch(name, accumulate):
    unbroken, _ = fit([*with_resume(name), save_all()], accumulate_grad_batches=accumulate)
    steps = 4 if accumulate == 1 else 2
    for epoch in (1, 3, 4):
        path = f"checkpoints/step={steps * epoch}.ckpt"
        assert_same(fit(with_resume(name), seed=7, ckpt_path=path, accumulate_grad_batches=accumulate)[0], unbroken)


@every
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_trains_in_other_precisions(name, precision):
    module, _ = fit([make_callback(name)], precision=precision)
    assert module.val_losses[-1] < 1.5
    assert all(weight.isfinite().all() for weight in module.parameters())


@every
def test_compiles_without_a_storm_of_recompiles(name):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def compiled():
        module = Toy()
        module.net = torch.compile(module.net, backend=backend)
        return module

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=8):
        module, _ = fit([make_callback(name)], make=compiled)
    assert 0 < len(graphs) <= 7
    assert module.val_losses[-1] < 1.5


@pytest.mark.parametrize("name", sorted(set(CALLBACKS) - {"EarlyStopping", *OBSERVERS}))
def test_logs_its_strength(name):
    _, fitted = fit([make_callback(name)], logger=L.loggers.CSVLogger("."), log_every_n_steps=2)
    logged = [key for key in fitted.callback_metrics if key.startswith("reg/")]
    assert logged
    assert all(key in open(f"{fitted.logger.log_dir}/metrics.csv").readline() for key in logged)  # noqa: PTH123, SIM115


@settings(max_examples=25)
@given(st.data(), st.sets(st.sampled_from(CALLBACKS)), st.booleans(), st.sampled_from([1.0, 0.5]))
def test_order_never_matters_and_what_was_scored_is_delivered(tmp_path_factory, data, names, weights_only, interval):
    names = sorted(names | {"EarlyStopping"})
    results = []
    for order in (names, data.draw(st.permutations(names))):
        saver = L.callbacks.ModelCheckpoint(
            tmp_path_factory.mktemp("best"), monitor="val_loss", save_weights_only=weights_only
        )
        module, _ = fit([saver, *map(make_callback, order)], val_check_interval=interval)
        assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-6)
        assert_same(Toy.load_from_checkpoint(saver.best_model_path, weights_only=True), module)
        results.append(module)
    assert_same(*results)


def test_all_together_resume_bit_for_bit():
    everything = partial(map, make_callback, CALLBACKS)
    unbroken, _ = fit([*everything(), save_all()], max_epochs=6)
    for step in (4, 16, 20):
        assert_same(fit(everything(), seed=3, ckpt_path=f"checkpoints/step={step}.ckpt", max_epochs=6)[0], unbroken)


@every
def test_works_from_a_modules_configure_callbacks_and_in_a_fast_dev_run(name):
    class Configuring(Toy):
        def configure_callbacks(self):
            return make_callback(name)

    assert_same(fit(make=Configuring)[0], fit([make_callback(name)])[0])
    assert fit([make_callback(name)], fast_dev_run=True)[1].global_step == 1


def test_the_learning_rate_finder_leaves_no_trace():
    callbacks = partial(map, make_callback, CALLBACKS)
    plain, _ = fit(callbacks())
    L.seed_everything(0, verbose=False)
    module, tuned = Toy(), trainer(callbacks())
    L.tuner.Tuner(tuned).lr_find(module, *loaders(), num_training=20, update_attr=False)
    assert repr(module) == repr(plain)
    tuned.fit(module, *loaders())
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-6)


@pytest.mark.parametrize("classes", [None, 3])
def test_recommended_is_a_plain_list(classes):
    callbacks = reg.recommended(classes)
    assert [type(c).__name__ for c in callbacks] == [
        "EMA",
        "EarlyStopping",
        *OBSERVERS,
        *["LabelSmoothing"] * bool(classes),
    ]
    module, _ = fit(callbacks)
    assert val_loss(module) == pytest.approx(min(module.val_losses), abs=1e-6)
