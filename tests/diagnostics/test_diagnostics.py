import itertools
import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

import lightning_reg as reg
from lightning_reg.diagnostics.calibration import fit_temperature
from lightning_reg.diagnostics.decomposition import decompose
from tests import toys


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_the_temperature_that_made_the_labels_is_found():
    logits = 2 * torch.randn(20_000, 5)
    assert fit_temperature(logits * 0.4, torch.multinomial(logits.softmax(1), 1)[:, 0]) == pytest.approx(0.4, rel=0.03)


def test_a_split_with_no_error_does_not_make_a_model_certain():
    logits = 3 * torch.eye(4).repeat(10, 1)
    assert 0.95 < (logits / fit_temperature(logits, logits.argmax(1))).softmax(1).max() < 0.995


def test_monte_carlo_dropout_has_the_known_moments_and_moves_no_statistics():
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.5))
    before = toys.weights(net)
    result = reg.mc_dropout(net, torch.tensor([[0.7, 0.2]]), 4000, softmax=False)
    assert result.mean[0].tolist() == pytest.approx([0.7, 0.2], rel=0.05)
    assert result.std[0].tolist() == pytest.approx([0.7, 0.2], rel=0.01)
    toys.assert_same(net, before)
    assert net[0].training


def test_monte_carlo_dropout_reaches_transformer_layers_and_needs_dropout():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    assert reg.mc_dropout(layer, torch.randn(2, 3, 8), 3).std.min() > 0
    with pytest.raises(reg.InputError, match="no dropout"):
        reg.mc_dropout(nn.Dropout(0), torch.ones(1, 2))
    assert reg.mc_dropout(nn.Dropout(0), torch.ones(1, 20), rate=0.5).std.max() > 0


def test_entropy_is_higher_on_wrong_and_on_foreign_inputs():
    x, y = (torch.tensor(values) for values in load_digits(return_X_y=True))
    x = x.float() / 16
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(net(x[:900]), y[:900]).backward()
        optimizer.step()
    known, foreign = (reg.mc_dropout(net, inputs) for inputs in (x[900:], x[900:, torch.randperm(64)]))
    assert roc_auc_score(known.mean.argmax(1) != y[900:], known.entropy) > 0.85
    assert roc_auc_score([0] * 897 + [1] * 897, torch.cat([known.entropy, foreign.entropy])) > 0.85


def test_on_a_known_quadratic_the_terms_add_up_and_the_curve_is_a_u():
    rng, noise = np.random.default_rng(0), 0.25
    x, test_x = np.linspace(-1, 1, 20), rng.uniform(-1, 1, 5000)
    truth = np.polynomial.Polynomial([1, -1, 2])
    samples = truth(x)[:, None] + rng.normal(0, noise**0.5, (20, 400))
    targets = torch.tensor(truth(test_x) + rng.normal(0, noise**0.5, 5000))[:, None]
    errors = []
    for degree in range(7):
        predictions = (np.vander(test_x, degree + 1) @ np.polyfit(x, samples, degree)).T
        terms = decompose(torch.tensor(predictions)[..., None], targets, noise)
        assert terms.bias_squared + terms.variance + terms.noise == pytest.approx(terms.error)
        assert terms.bias_squared == pytest.approx(np.mean((predictions.mean(0) - truth(test_x)) ** 2), abs=0.02)
        errors.append(terms.error)
    assert errors[:3] == sorted(errors[:3], reverse=True)
    assert errors[2:] == sorted(errors[2:])


def test_vc_dimensions():
    assert [reg.capacity.vc_dimension(*arguments).value for arguments in ((5,), (1, 4), (2, 2), (3, 3))] == [
        6,
        5,
        6,
        20,
    ]
    assert str(reg.capacity.vc_dimension(5)) == "VC dimension: 6 (exact)"


def test_the_rademacher_estimate_falls_with_regularisation_and_with_the_sample():
    def estimate(count, l2):
        x = torch.randn(count, 30)

        def fit(signs):
            data = reg.TabularDataModule(
                torch.utils.data.TensorDataset(x, signs),
                val_path=torch.utils.data.TensorDataset(x[:2], signs[:2]),
                test_fraction=0,
                batch_size=count,
            )
            module = reg.LitRegressor("linear", model_args=data.model_args, lr=0.05, weight_decay=0)
            toys.trainer([reg.WeightPenalty(l2=l2)], max_epochs=30, limit_val_batches=0).fit(module, data)
            return module(x)

        return reg.capacity.rademacher_complexity(fit, count, draws=3)

    base = estimate(40, 0.01)
    assert base.kind == "estimate"
    assert base.value > estimate(40, 1).value > estimate(40, 10).value
    assert estimate(400, 0.01).value == pytest.approx(31 / 400, abs=0.04)


def test_the_spectral_bound_lies_above_a_linear_classs_true_complexity():
    x, layer = torch.randn(12, 4), nn.Linear(4, 1)
    signs = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=12)))
    exact = layer.weight.norm() * (signs @ x).norm(dim=1).mean() / 12
    bound = reg.capacity.spectral_bound(layer, x)
    assert bound.kind == "bound"
    assert exact <= bound.value <= math.sqrt(2) * exact
    deep = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    before = reg.capacity.spectral_bound(deep, x).value
    deep[0].weight.data *= 3
    assert reg.capacity.spectral_bound(deep, x).value == pytest.approx(3 * before)
