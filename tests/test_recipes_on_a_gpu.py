"""Each bundled recipe from training to an export. A new recipe joins these tests by itself."""

import numpy as np
import pytest
import torch

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.diagnostics.calibration import reliability
from lightning_reg.diagnostics.capacity import spectral_bound
from lightning_reg.recipe import entries
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import bundled_recipes, load_recipe
from tests import toys
from tests.commands import SMALL, image_folder, on_small_data, run, with_entry
from tests.probe import Probe

pytestmark = pytest.mark.cuda
ON_A_GPU = ("trainer.accelerator=cuda", "trainer.devices=1", "trainer.max_epochs=1")
PROBE = "regularize.probe.class_path=tests.probe.Probe"


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_recipe_trains_without_waiting_for_the_gpu_and_then_predicts_and_exports(name, capsys):
    path, settings = on_small_data(name)
    size = {"tabular": 16, "text": 12}.get(name, 4)
    summary = run(name, *settings, *ON_A_GPU, PROBE, f"data.batch_size={size}", "short_runs=null")
    assert Probe.counts.keys() == {"kernels", "uploads"}
    assert summary["device"] == "cuda:0"
    assert main(["predict", "run", str(path), "--out", "p.csv", "--device", "cuda"]) == 0
    assert main(["export", "run"]) == 0
    there, here = (reg.load(*source).predict(path) for source in (["run"], ["run/export"]))
    assert np.array_equal(there.prediction, here.prediction)


@pytest.mark.parametrize("entry", sorted(entries.entry_names("image")))
def test_no_regulariser_makes_a_step_wait(entry):
    settings = [f"data.path={image_folder('photos', count=20)}", *SMALL, *ON_A_GPU, "regularize=null"]
    parts = build(load_recipe("image", [*settings, "short_runs=null", with_entry(entry), PROBE]))
    parts.trainer([], enable_checkpointing=False, enable_progress_bar=False).fit(parts.module, parts.data)
    assert Probe.counts.keys() == {"kernels", "uploads"}


@pytest.mark.parametrize(
    ("name", "more", "key"),
    [
        ("tabular", ["model.name=linear", "regularize.dropout=null", "regularize.noise={}"], "coefficients"),
        ("language-model", ["model.num_experts=2"], "test_perplexity"),
    ],
)
def test_the_other_bundled_nets_run(name, more, key):
    assert run(name, *on_small_data(name)[1], *ON_A_GPU, *more)[key]


@pytest.mark.parametrize(
    ("side", "batch_size", "own", "place"),
    [(32, 512, [], "cpu"), (224, 27, [], "cpu"), (224, 28, [], "cuda"), (32, 8, [lambda images: images], "cuda")],
)
def test_the_gpu_augments_large_batches_and_runs_your_own_transforms(side, batch_size, own, place):
    class Ours(reg.augment.RandAugment):
        def __call__(self, images):
            seen.append(images.device.type)
            return super().__call__(images)

    data, seen = reg.ImageDataModule(image_folder("photos"), side, transform=[Ours(), *own], batch_size=batch_size), []
    net = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    module = reg.LitClassifier(net.append(torch.nn.Linear(3, 3)), 3)
    toys.trainer(accelerator="cuda", devices=1, max_steps=1).fit(module, data)
    assert seen == [place]


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (reg.augment.PitchShift(p=0.5), (9, 3000)),
        (reg.augment.TimeStretch(p=0.5), (9, 3000)),
        (reg.augment.SpecAugment(time_warp=4), (9, 20, 50)),
        (reg.augment.RandomEqualizer(), (9, 20, 50)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_audio_transforms_give_what_the_cpu_gives(transform, shape):
    x, lengths = torch.randn(shape), torch.linspace(shape[-1] / 2, shape[-1], shape[0]).long()
    results = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        results.append(transform(x.to(device), lengths))
    torch.testing.assert_close(*results, atol=5e-3, rtol=0, check_device=False)


def test_diagnostics_take_what_is_on_a_gpu():
    net, x, y = torch.nn.Linear(5, 3), torch.randn(40, 5), torch.arange(40) % 3
    bound, bins = spectral_bound(net, x).value, reliability(net(x).detach(), y)
    net, x, y = net.cuda(), x.cuda(), y.cuda()
    assert spectral_bound(net, x).value == pytest.approx(bound)
    torch.testing.assert_close(reliability(net(x).detach(), y), bins, atol=1e-4, rtol=0)


def test_regularising_adds_little_to_a_steps_kernels_and_uploads():
    settings = ("image", f"data.path={image_folder('photos', count=150, size=(32, 32))}", "data.image_size=32")
    run(*settings, *ON_A_GPU, "regularize=null", "short_runs=null", PROBE, out="bare")
    bare = dict(Probe.counts)
    run(*settings, *ON_A_GPU, "short_runs=null", PROBE)
    assert sum(bare.values()) < sum(Probe.counts.values()) <= 1.3 * sum(bare.values())
    assert Probe.counts["uploads"] == 3  # the images, the labels, and all the draws


def test_sampled_predictions_repeat_and_leave_the_programs_draws_alone():
    path, settings = on_small_data("tabular")
    run("tabular", *settings, *ON_A_GPU)
    predictor = reg.load("run", device="cuda")
    first = predictor.predict(path, samples=4)
    torch.rand(1, device="cuda")
    state = torch.cuda.get_rng_state()
    assert np.array_equal(predictor.predict(path, samples=4).spread, first.spread)
    assert first.spread.min() > 0
    assert torch.equal(torch.cuda.get_rng_state(), state)
