from pathlib import Path

import pytest
import torch

import lightning_reg as reg
from lightning_reg.runs.build import build
from lightning_reg.runs.recipe import load_recipe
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
    eased = [*settings, f"regularize.{entry}={{}}", f"short_runs={{epochs: 10, ease: [{entry}]}}"]
    noisy, clean = (planned(kind, *common, *more).data.train_dataloader() for more in (eased, [*eased, common[1]]))
    changed = [not torch.equal(a[0], b[0]) for _ in range(40) for a, b in zip(noisy, clean, strict=True)]
    assert sum(changed) / len(changed) == pytest.approx(share, abs=0.12 * (share < 1))


def test_listed_callbacks_are_weakened_by_the_length_in_steps_and_others_are_not():
    added = ["regularize.dropout.rate=0.4", "regularize.stochastic_depth.rate=0.4", "model.name=small_resnet"]
    length = ["trainer.max_epochs=null", "trainer.max_steps=20", "short_runs={epochs: 10, ease: [mix, dropout]}"]
    parts = planned("image", f"data.path={image_folder('photos')}", *SMALL, *added, *length)
    assert len(parts.data.train_dataloader()) == 4
    found = {type(callback): callback for callback in parts.callbacks}
    assert found[reg.Mix].transform.p == pytest.approx(0.25 / 4)
    assert (found[reg.DropoutSchedule].rate, found[reg.StochasticDepth].rate) == pytest.approx((0.1, 0.4))


def test_the_run_says_so_and_its_resolved_recipe_repeats_it(capsys):
    summary = run("image", f"data.path={image_folder('photos')}", *SMALL, "short_runs.epochs=6")
    assert (summary["eased"], summary["eased_to"]) == (["rand_augment", "mix"], 0.25)
    assert "rand_augment, mix had 25% of their strength" in capsys.readouterr().out
    run("run/recipe.yaml", "data.num_workers=1", out="again")
    assert_same(*(torch.load(Path(folder, "best.ckpt"))["state_dict"] for folder in ("run", "again")))
    assert "eased" not in run("run/recipe.yaml", "short_runs=null", out="full")


@pytest.mark.parametrize(("entry", "message"), [("flip", "flip cannot be eased"), ("mixx", "Did you mean 'mix'")])
def test_what_cannot_be_eased_is_refused(entry, message):
    with pytest.raises(reg.InputError, match=f"short_runs.ease: .*{message}"):
        planned("digits", f"short_runs.ease=[{entry}]", "regularize.flip={}")
