from functools import partial
from pathlib import Path

import pytest
import timm
import timm.optim
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_reg as reg
from lightning_reg.functional.losses import cross_entropy
from lightning_reg.nn.selection import select_parameters
from lightning_reg.optim.hardware import has_native_bf16
from tests import toys
from tests.commands import image_folder
from tests.toys import assert_same, fit, save_all


def classifier(**options):
    return reg.LitClassifier(toys.net(norm=False, dropout=0), 3, **{"lr": 0.05} | options)


def test_the_loss_is_torchs_for_hard_and_soft_targets():
    logits, labels, soft = torch.randn(6, 3), torch.tensor([0, 1, 2, 2, -100, 0]), torch.rand(6, 3).softmax(1)
    for targets in (labels, soft):
        torch.testing.assert_close(
            cross_entropy(logits, targets, 0.1), F.cross_entropy(logits, targets, label_smoothing=0.1)
        )


def test_class_weights_have_one_definition_with_smoothing_and_mixing():
    logits, labels, weights = torch.randn(6, 3), torch.tensor([0, 1, 2, 2, 2, 0]), torch.tensor([1.0, 5.0, 0.5])
    one_hot, others = F.one_hot(labels).float(), labels.roll(1)
    torch.testing.assert_close(cross_entropy(logits, labels, 0, weights), F.cross_entropy(logits, labels, weights))
    torch.testing.assert_close(
        cross_entropy(logits, one_hot, 0.1, weights), cross_entropy(logits, labels, 0.1, weights)
    )
    parts = [
        (share * weights[y], F.cross_entropy(logits, y, reduction="none", label_smoothing=0.1))
        for share, y in ((0.3, labels), (0.7, others))
    ]
    expected = sum((w * loss).sum() for w, loss in parts) / sum(w.sum() for w, _ in parts)
    torch.testing.assert_close(cross_entropy(logits, 0.3 * one_hot + 0.7 * one_hot.roll(1, 0), 0.1, weights), expected)


@pytest.mark.parametrize("weights", [None, [1, 4, 2]])
def test_smoothing_is_left_to_a_callback(weights):
    in_the_loss, _ = fit(make=partial(classifier, label_smoothing=0.2, class_weights=weights))
    by_callback, _ = fit([reg.LabelSmoothing(3, 0.2)], make=partial(classifier, class_weights=weights))
    assert_same(by_callback, in_the_loss, rtol=0, atol=1e-4)


def test_balanced_weights_come_from_the_training_split():
    data = reg.TabularDataModule(
        TensorDataset(torch.randn(100, 6), torch.tensor([0] * 60 + [1] * 20 + [2] * 20)), test_fraction=0
    )
    module, _ = fit(make=partial(classifier, class_weights="balanced"), data=lambda: data, max_epochs=1)
    assert module.task.class_weights.tolist() == pytest.approx([5 / 9, 5 / 3, 5 / 3])


def test_validation_figures_are_scikit_learns_and_never_smoothed():
    uneven = toys.loaders()[0], DataLoader(toys.dataset(40, 1), 17)
    module, trainer = fit(make=partial(classifier, class_weights=[1, 9, 1]), data=lambda: uneven)
    x, y = toys.dataset(40, 1).tensors
    logits = module.eval()(x).detach()
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert logged["val_loss"] == pytest.approx(metrics.log_loss(y, logits.double().softmax(1)))
    assert logged["val_acc"] == pytest.approx(metrics.accuracy_score(y, logits.argmax(1)))
    assert logged["val_balanced_acc"] == pytest.approx(metrics.balanced_accuracy_score(y, logits.argmax(1)))
    lowest = min(F.cross_entropy(logits * factor, y) for factor in torch.linspace(0.25, 4, 200))
    assert logged["val_loss_calibrated"] == pytest.approx(float(lowest), abs=3e-3)


def test_the_rate_warms_up_and_follows_a_cosine():
    rates = []

    class Watching(reg.LitClassifier):
        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[1]["lr"])

    fit(make=lambda: Watching(toys.net(), 3, lr=0.1, warmup=0.25), max_epochs=2)
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.0933, 0.075, 0.05, 0.025, 0.0067], abs=1e-4)


def test_settings_given_now_win_over_a_restored_optimizers():
    fit([save_all()], make=classifier, max_epochs=1)
    _, trainer = fit(
        make=partial(classifier, lr=0.007, weight_decay=0.4, schedule="constant"), ckpt_path="checkpoints/step=4.ckpt"
    )
    assert [(g["lr"], g["weight_decay"]) for g in trainer.optimizers[0].param_groups] == [(0.007, 0.4), (0.007, 0)]


@pytest.mark.parametrize("name", ["test_vit", "swin_tiny_patch4_window7_224", "test_resnet"])
def test_what_timm_exempts_from_decay_is_exempt(name):
    with torch.device("meta"):
        net = timm.create_model(name)
    theirs = timm.optim.param_groups_weight_decay(
        net, 0.1, no_weight_decay_list=getattr(net, "no_weight_decay", set)()
    )[1]
    assert set(select_parameters(nn.Sequential(net)).values()) == set(theirs["params"])


@pytest.mark.parametrize("bf16", [None, False])
def test_a_named_model_takes_the_fast_path_and_is_scored_in_full_precision(bf16):
    seen = {}
    module = reg.LitClassifier("small_net", 3, model_args={"widths": [8]}, bf16=bf16)
    layer = module.model.features[2][0]
    layer.register_forward_hook(lambda layer, x, y: seen.update({layer.training: y}))
    _, trainer = fit(make=lambda: module, data=lambda: reg.ImageDataModule(image_folder("photos")), max_epochs=1)
    assert (seen[True].dtype == torch.bfloat16) == (bf16 is None and has_native_bf16(torch.device("cpu")))
    assert seen[False].dtype == torch.float32
    assert seen[True].is_contiguous(memory_format=torch.channels_last)
    assert trainer.optimizers[0].param_groups[0]["fused"]


def test_a_users_net_may_use_view_and_gradients_may_be_clipped_under_amp():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = nn.Conv2d(3, 2, 19), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.convolution(x).view(len(x), -1))

    data = reg.ImageDataModule(image_folder("photos"))
    _, trainer = fit(
        make=lambda: reg.LitClassifier(Viewing(), 3, optimizer="sgd"),
        data=lambda: data,
        precision="bf16-mixed",
        gradient_clip_val=1,
    )
    assert trainer.global_step == 4


def test_a_pretrained_models_checkpoint_loads_bare_without_fetching_again(monkeypatch):
    asked, create = [], timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **more: asked.append(pretrained) or create(name, **more)
    )
    data = reg.ImageDataModule(image_folder("photos"), 32)
    module, _ = fit(
        [reg.EMA(), save_all()],
        make=lambda: reg.LitClassifier("test_resnet", 3, pretrained=True),
        data=lambda: data,
        max_epochs=1,
    )
    loaded = reg.LitClassifier.load_from_checkpoint("checkpoints/step=1.ckpt", weights_only=True)
    assert asked == [True, False]
    assert_same(loaded, module)
    assert data.encoder.mean == loaded.input_statistics[0] == list(module.model.pretrained_cfg["mean"])


def test_a_users_net_is_passed_back_and_loads_uncompiled():
    module, _ = fit(
        [reg.EMA(), save_all()],
        make=lambda: reg.LitClassifier(torch.compile(toys.net(), backend="eager"), 3),
        max_epochs=1,
    )
    assert_same(reg.LitClassifier.load_from_checkpoint("checkpoints/step=4.ckpt", model=toys.net()), module)


def test_testing_a_checkpoint_on_other_data_uses_the_training_statistics():
    first = reg.ImageDataModule(image_folder("photos"))
    make = partial(reg.LitClassifier, "small_net", 3, model_args={"widths": [8]})
    fit([save_all()], make=make, data=lambda: first, max_epochs=1)
    other = reg.ImageDataModule(image_folder("other photos"))
    assert other.encoder != first.encoder
    toys.trainer().test(make(), other, ckpt_path="checkpoints/step=1.ckpt", verbose=False)
    assert other.encoder == first.encoder


def test_a_regressor_answers_in_the_targets_units_after_loading_too():
    x = torch.randn(200, 6)
    data = reg.TabularDataModule(TensorDataset(x, 5000 + 300 * x[:, 0]))
    make = partial(reg.LitRegressor, "linear", model_args=data.model_args, lr=0.1, weight_decay=0)
    module, trainer = fit([save_all(every_n_epochs=40)], make=make, data=lambda: data, max_epochs=40)
    assert trainer.callback_metrics["val_rmse"] < 4
    assert data.coefficients(module)["x0"] == pytest.approx(300, abs=3)
    loaded = reg.LitRegressor.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert data.coefficients(loaded)["(intercept)"] == pytest.approx(5000, abs=3)


def test_everything_works_from_a_lightning_cli_yaml(monkeypatch):
    image_folder("photos")
    Path("cli.yaml").write_text("""
model:
  class_path: lightning_reg.LitClassifier
  init_args: {model: small_net, num_classes: 3, lr: 0.01, model_args: {widths: [8]}}
data:
  class_path: lightning_reg.ImageDataModule
  init_args:
    path: photos
    batch_size: 8
    transform: {class_path: lightning_reg.augment.RandAugment, init_args: {num_ops: 1}}
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks:
    - {class_path: lightning_reg.EMA, init_args: {decay: 0.9}}
    - {class_path: lightning_reg.SWA, init_args: {start: 0, lr: [0.01, 0.001]}}
    - {class_path: lightning_reg.EarlyStopping, init_args: {patience: 3}}
    - {class_path: lightning_reg.Mix, init_args: {num_classes: 3}}
    - {class_path: lightning_reg.LabelSmoothing, init_args: {num_classes: 3}}
    - {class_path: lightning_reg.WeightPenalty, init_args: {l1: 1.0e-4, exclude: [model.head]}}
    - {class_path: lightning_reg.MaxNorm, init_args: {radius: 3}}
    - {class_path: lightning_reg.DropoutSchedule, init_args: {rate: 0.1, schedule: ramp_up}}
    - {class_path: lightning_reg.StochasticDepth, init_args: {blocks: model.features.2}}
    - {class_path: lightning_reg.GhostBatchNorm, init_args: {size: 4}}
    - lightning_reg.SpectralNorm
    - lightning_reg.SAM
    - lightning_reg.ExactResume
    - lightning_reg.OverfitMonitor
""")
    monkeypatch.setattr("sys.argv", ["cli"])
    cli = LightningCLI(args=["fit", "--config", "cli.yaml"])
    assert (cli.model.hparams.lr, cli.datamodule.batch_size, cli.datamodule.transform.num_ops) == (0.01, 8, 1)
    assert cli.trainer.callback_metrics["reg/swa_samples"] == 2
    assert reg.LitClassifier.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path).hparams.lr == 0.01


@pytest.mark.parametrize(("size", "dtype"), [(16, torch.float32), (32, torch.bfloat16)])
def test_bf16_is_left_off_where_torchs_gradients_would_be_wrong(size, dtype):
    module, seen = reg.LitClassifier("test_resnet", 3, bf16=True), []
    module.model.conv1.register_forward_hook(lambda layer, x, y: seen.append(y.dtype) if layer.training else None)
    fit(make=lambda: module, data=lambda: reg.ImageDataModule(image_folder("photos"), size), max_epochs=1)
    assert seen == [dtype]


def test_a_fit_may_follow_a_validation():
    module, trainer = classifier(), toys.trainer()
    before = trainer.validate(module, toys.loaders()[1], verbose=False)[0]["val_loss"]
    trainer.fit(module, *toys.loaders())
    assert trainer.callback_metrics["val_loss"] < before


def test_a_transformer_is_built_for_the_size_of_the_data():
    data = reg.ImageDataModule(image_folder("photos"), 32)
    assert reg.LitClassifier("test_vit", 3, model_args=data.model_args)(data.encoder.example()).shape == (2, 3)


def test_the_backbone_can_learn_more_slowly_than_the_classifier():
    make = partial(reg.LitClassifier, "test_resnet", 3, lr=0.1, backbone_lr_share=0.01, schedule="constant")
    module, trainer = fit(make=make, data=lambda: reg.ImageDataModule(image_folder("photos")), max_epochs=1)
    rates = {weight: group["lr"] for group in trainer.optimizers[0].param_groups for weight in group["params"]}
    assert all(rates[weight] == (0.1 if ".fc." in name else 0.001) for name, weight in module.named_parameters())


def test_perplexity_is_the_exponential_of_the_loss_per_token():
    logits, tokens = torch.randn(4, 5, 7), torch.randint(7, (4, 5))
    tokens[0, 2:] = -100
    scores = reg.LitLanguageModel(nn.Identity(), 7).score([(logits[:1], tokens[:1]), (logits[1:], tokens[1:])])
    assert scores["perplexity"] == pytest.approx(F.cross_entropy(logits.transpose(1, 2), tokens).exp().item())


def test_the_experts_balance_loss_is_trained_on():
    experts = reg.MixtureOfExperts(6, num_experts=4, balance=0.5)
    module, (x, y) = (
        reg.LitClassifier(nn.Sequential(experts, nn.Linear(6, 3)), 3, label_smoothing=0),
        toys.dataset(12, 0).tensors,
    )
    added = module.training_step([x, y]) - F.cross_entropy(module(x), y)
    probabilities = experts.gate(x).softmax(1)
    load = torch.bincount(probabilities.topk(2).indices.flatten(), minlength=4) / 24
    assert added.item() == pytest.approx(0.5 * 4 * (load * probabilities.mean(0)).sum().item(), abs=1e-5)
