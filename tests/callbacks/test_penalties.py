"""Penalties and constraints, against closed forms and scikit-learn."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet, Lasso, Ridge
from torch import nn
from torch.optim import SGD, Adam, AdamW

import lightning_reg as reg
from tests import toys
from tests.toys import L, Record, Toy, assert_same, fit, loaders

X, Y = (torch.tensor((a - a.mean(0)) / a.std(0), dtype=torch.float32) for a in load_diabetes(return_X_y=True))


class Linear(L.LightningModule):
    def __init__(self, optimizer, start=None, anneal=False):
        super().__init__()
        self.layer, self.make_optimizer, self.anneal, self.has_data = (
            nn.Linear(10, 1),
            optimizer,
            anneal,
            start is None,
        )
        if start is not None:
            nn.init.constant_(self.layer.weight, start)
            nn.init.constant_(self.layer.bias, start)

    def training_step(self, batch):
        return (self.layer(X)[:, 0] - Y).square().mean() / 2 * self.has_data

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        steps = self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, 4 - 4 * step / steps) if self.anneal else 1
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def solve(callbacks, optimizer, steps, start=None, anneal=False, **options):
    module, _ = fit(
        callbacks,
        make=partial(Linear, optimizer, start, anneal),
        data=lambda: (range(4 * steps),),
        max_steps=steps,
        **options,
    )
    return module.layer


def test_l2_shrinks_by_one_minus_rate_times_strength_and_spares_the_bias():
    layer = solve([reg.WeightPenalty(l2=0.001)], partial(SGD, lr=0.01), 10_000, start=1.0, barebones=True, logger=None)
    assert layer.weight.detach() == pytest.approx(0.905, abs=5e-4)
    assert layer.bias == 1


def test_l2_is_decoupled_decay_under_sgd_and_not_under_adam():
    penalised = partial(solve, [reg.WeightPenalty(l2=0.1, include=["layer.weight", "layer.bias"])], steps=20)
    assert_same(
        penalised(partial(SGD, lr=0.1)), solve([], partial(SGD, lr=0.1, weight_decay=0.1), 20), rtol=0, atol=1e-6
    )
    adam = penalised(partial(Adam, lr=0.1))
    assert_same(adam, solve([], partial(Adam, lr=0.1, weight_decay=0.1), 20), rtol=0, atol=1e-4)
    assert (adam.weight - solve([], partial(AdamW, lr=0.1, weight_decay=0.1), 20).weight).abs().max() > 1e-2


@pytest.mark.parametrize(("steps", "is_zero"), [(49, False), (51, True), (80, True)])
def test_l1_reaches_exactly_zero_and_stays(steps, is_zero):
    layer = solve([reg.WeightPenalty(l1=0.001)], partial(SGD, lr=0.01), steps, start=5e-4)
    assert (layer.weight == 0).all() == is_zero


OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.3),
    "momentum": partial(SGD, lr=0.05, momentum=0.9),
    "adam": partial(Adam, lr=0.02),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("strengths", "reference"),
    [
        ({"l1": 0.05}, Lasso(0.05, tol=1e-8)),
        ({"l1": 0.05, "l2": 0.15}, ElasticNet(alpha=0.2, l1_ratio=0.25, tol=1e-8)),
        ({"l2": 0.2}, Ridge(0.2 * len(X))),
    ],
    ids=["lasso", "elastic net", "ridge"],
)
def test_a_linear_model_reaches_scikit_learns(optimizer, strengths, reference):
    weight = solve([reg.WeightPenalty(**strengths)], OPTIMIZERS[optimizer], 400).weight.detach()[0].numpy()
    expected = reference.fit(X.double().numpy(), Y.double().numpy()).coef_
    np.testing.assert_allclose(weight, expected, atol=1e-3)
    np.testing.assert_array_equal(weight == 0, expected == 0)


@pytest.mark.parametrize("fused", [False, True])
def test_the_strength_is_the_same_under_accumulation_and_the_grad_scaler(fused):
    run = partial(solve, [reg.WeightPenalty(l1=0.01, l2=0.5)], partial(SGD, lr=0.1, fused=fused), 5)
    plain = run()
    assert_same(run(accumulate_grad_batches=4), plain, rtol=0, atol=1e-6)
    scaler = L.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    assert_same(run(plugins=scaler), plain, rtol=0, atol=2e-3)


@pytest.mark.parametrize("averager", [reg.EMA, partial(reg.SWA, 0.25)])
def test_averaged_weights_are_still_sparse(averager):
    live, penalty = Record("on_train_batch_end"), reg.WeightPenalty(l1=0.03)
    module, fitted = fit([penalty, averager(), live], max_epochs=8)
    matrices = {name: value for name, value in module.state_dict().items() if value.ndim == 2}
    assert all(torch.equal(value == 0, live.seen[-1][name] == 0) for name, value in matrices.items())
    sparsity = torch.cat([value.flatten() == 0 for value in matrices.values()]).float().mean()
    assert 0.2 < sparsity == fitted.callback_metrics["reg/sparsity"] == penalty.sparsity()


def test_a_norm_constraint_reaches_the_ridge_solution():
    ridge = Ridge(0.2 * len(X)).fit(X.numpy(), Y.numpy()).coef_
    layer = solve([reg.MaxNorm(float(np.linalg.norm(ridge)), per="tensor")], OPTIMIZERS["sgd"], 200)
    np.testing.assert_allclose(layer.weight.detach()[0], ridge, atol=1e-4)


def test_max_norm_holds_for_each_unit_at_every_step_and_on_the_average():
    live = Record("on_train_batch_end")
    module, _ = fit([reg.EMA(0.99, warmup=False), reg.MaxNorm(0.3, exclude="net.4"), live])
    for state in (*live.seen, module.state_dict()):
        assert state["net.0.weight"].norm(dim=1).max() <= 0.3 + 1e-6
    assert live.seen[-1]["net.0.weight"].norm(dim=1).max() > 0.299
    assert live.seen[-1]["net.4.weight"].norm(dim=1).max() > 0.4


@pytest.mark.parametrize("others", [[], [reg.EMA(0.9)], [reg.SWA(0.25), reg.WeightPenalty(l1=0.01)]])
def test_spectral_norm_holds_by_svd(others):
    live = Record("on_train_batch_end")
    module, _ = fit([reg.SpectralNorm(), live, *others])

    def largest(state):
        return max(torch.linalg.svdvals(value)[0] for value in state.values() if value.ndim == 2)

    assert 0.8 < largest(module.state_dict()) <= 1 + 1e-5
    assert max(map(largest, live.seen)) < 1.2 < largest(fit()[0].state_dict())


def test_several_penalties_act_on_their_own_weights():
    module, fitted = fit(
        [reg.WeightPenalty(l1=10, include="net.0"), reg.WeightPenalty(l2=1e-4, exclude="net.0")],
        make=partial(Toy, norm=False),
    )
    assert not module.net[0].weight.any()
    assert module.net[4].weight.all()
    assert sum(name.startswith("reg/l") for name in fitted.callback_metrics) == 2


def test_a_penalty_that_cannot_act_says_so():
    with pytest.raises(reg.InputError, match="would do nothing"):
        reg.WeightPenalty()
    with pytest.raises(
        reg.InputError, match=r"include: 'net\.0\.wieght' matches nothing. Did you mean 'net\.0\.weight'"
    ):
        fit([reg.WeightPenalty(l2=1, include="net.0.wieght")])
    with pytest.raises(reg.InputError, match="no trained weight"):
        fit([reg.MaxNorm(1, include="*.bias")])
    with pytest.raises(reg.InputError, match="not known for RMSprop"):
        solve([reg.WeightPenalty(l1=1)], torch.optim.RMSprop, 1)


def test_a_decay_too_small_to_matter_is_pointed_out(recwarn):
    solve([reg.EMA()], partial(AdamW, lr=0.1, weight_decay=0.1), 10)
    assert not [w for w in recwarn if w.category is reg.RegularizationWarning]
    with pytest.warns(reg.RegularizationWarning, match="too small to matter.* 0.0001%"):
        solve([reg.EMA()], partial(AdamW, lr=1e-3, weight_decay=1e-4), 10)


@pytest.mark.filterwarnings("error:Weight decay is too small")
def test_a_resume_does_not_judge_the_decay_by_the_stored_rate():
    def classifier(rate):
        return lambda: reg.LitClassifier(toys.net(), 3, lr=rate)

    with pytest.warns(reg.RegularizationWarning, match="too small to matter"):
        fit([reg.EMA(), toys.save_all()], make=classifier(1e-4))
    _, trainer = fit([reg.EMA()], make=classifier(0.1), ckpt_path="checkpoints/step=8.ckpt")
    assert trainer.optimizers[0].param_groups[0]["initial_lr"] == 0.1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_sam_steps_along_the_gradient_from_uphill(accumulate):
    class Descending(Toy):
        def configure_optimizers(self):
            return SGD(self.parameters(), 0.1)

    data = partial(loaders, shuffle=False)
    module, _ = fit(
        [reg.SAM(0.5)], make=partial(Descending, dropout=0), data=data, max_steps=1, accumulate_grad_batches=accumulate
    )
    torch.manual_seed(0)
    net = Descending(dropout=0).net
    start = dict(net.named_parameters())
    step = dict.fromkeys(start, 0)
    for x, y in list(data()[0])[:accumulate]:
        first = torch.autograd.grad(nn.functional.cross_entropy(net(x), y), list(start.values()))
        norm = torch.cat([g.flatten() for g in first]).norm()
        uphill = {name: w + 0.5 * g / norm for (name, w), g in zip(start.items(), first, strict=True)}
        statistics = {name: buffer.clone() for name, buffer in net.named_buffers()}
        loss = nn.functional.cross_entropy(torch.func.functional_call(net, uphill | statistics, x), y)
        for name, gradient in zip(start, torch.autograd.grad(loss, list(uphill.values())), strict=True):
            step[name] = step[name] + gradient / accumulate
    expected = {name: weight - 0.1 * step[name] for name, weight in start.items()} | dict(net.named_buffers())
    assert_same(module.net, expected, rtol=0, atol=1e-6)


def test_sams_second_pass_gets_the_batch_as_the_first_did():
    class Consuming(Toy):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch.pop(0).mul_(4) / 4, batch.pop()], batch_idx)

    assert_same(fit([reg.SAM()], make=Consuming)[0], fit([reg.SAM()])[0])
