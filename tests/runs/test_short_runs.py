from pathlib import Path

import pytest
import torch

import lightning_reg as reg
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import load_recipe
from tests.commands import SMALL, audio_folder, image_folder, run, text_file
from tests.toys import assert_same

# For each kind of data, one transform that changes every batch.
NOISY = {
    "image": (image_folder, "noise", SMALL[:3]),
    "audio": (audio_folder, "equalizer", ("data.duration=0.5", "data.batch_size=8")),
    "text": (text_file, "masking", ("regularize.masking.p=0.9",)),
}


def planned(recipe, *overrides):
    parts = build(load_recipe(recipe, overrides))
    parts.trainer([])
    return parts


@pytest.mark.parametrize("kind", NOISY)
@pytest.mark.parametrize(("epochs", "share"), [(5, 0.25), (10, 1), (30, 1)])
def test_a_run_of_half_the_length_has_noise_in_a_quarter_of_its_batches(kind, epochs, share):
    make, entry, settings = NOISY[kind]
    common = [f"data.path={make('data')}", "regularize=null", f"trainer.max_epochs={epochs}"]
    eased = [*settings, f"regularize.{entry}={{}}", f"short_runs={{{entry}: 10}}"]
    noisy, clean = (planned(kind, *common, *more).data.train_dataloader() for more in (eased, [*eased, common[1]]))
    changed = [not torch.equal(a[0], b[0]) for _ in range(40) for a, b in zip(noisy, clean, strict=True)]
    assert sum(changed) / len(changed) == pytest.approx(share, abs=0.12 * (share < 1))


def test_listed_callbacks_are_weakened_by_the_length_in_steps_and_others_are_not():
    added = ["regularize.dropout.rate=0.4", "regularize.stochastic_depth.rate=0.4", "model.name=small_resnet"]
    length = ["trainer.max_epochs=null", "trainer.max_steps=20", "short_runs={mix: 10, dropout: 10}"]
    parts = planned("image", f"data.path={image_folder('photos')}", *SMALL, *added, *length)
    assert len(parts.data.train_dataloader()) == 4
    found = {type(callback): callback for callback in parts.callbacks}
    assert found[reg.Mix].p == pytest.approx(0.25 / 4)
    assert (found[reg.DropoutSchedule].rate, found[reg.StochasticDepth].rate) == pytest.approx((0.1, 0.4))


@pytest.mark.parametrize(("epochs", "padding", "flips"), [(1, 0, 0.005), (5, 1, 0.125), (10, 4, 0.5)])
def test_crops_move_less_and_flips_are_rarer(epochs, padding, flips):
    settings = [*SMALL, f"trainer.max_epochs={epochs}", "short_runs={crop: 10, flip: 10}"]
    data = planned("image", f"data.path={image_folder('photos')}", *settings).data
    crop, flip = data.transform[:2]
    dot = torch.zeros(2000, 1, 16, 16, dtype=torch.uint8)
    dot[..., 8, 8] = 255
    assert (crop(dot).nonzero()[:, 2] - 8).abs().max() == padding
    assert flip.p == pytest.approx(flips)
    assert next(iter(data.train_dataloader()))[0].shape == (8, 3, 16, 16)


def test_the_run_says_so_and_its_resolved_recipe_repeats_it(capsys):
    summary = run(
        "image",
        f"data.path={image_folder('photos')}",
        *SMALL,
        "short_runs={crop: 3, flip: null, rand_augment: 6, mix: 12}",
    )
    assert summary["eased"] == {"rand_augment": 1 / 4, "mix": 1 / 16}
    assert "their strength: rand_augment 25%, mix 6.2%" in capsys.readouterr().out
    run("run/recipe.yaml", "data.num_workers=1", out="again")
    assert_same(*(torch.load(Path(folder, "best.ckpt"))["state_dict"] for folder in ("run", "again")))
    assert "eased" not in run("run/recipe.yaml", "short_runs=null", out="full")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ema=5", "ema: cannot be eased"),
        ("mixx=5", "mixx: .*Did you mean 'mix'"),
        ("crop=0.5", "crop: is a number of epochs"),
    ],
)
def test_what_cannot_be_eased_is_refused(setting, message):
    with pytest.raises(reg.InputError, match=f"short_runs.{message}"):
        planned("digits", f"short_runs.{setting}")
