import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_reg as reg
from lightning_reg.callbacks.resizing import shrunk
from lightning_reg.cli import main
from lightning_reg.recipe.entries import build_entries
from lightning_reg.recipe.recipe import load_recipe
from lightning_reg.studies.grids import grids_for, with_values
from tests.commands import SMALL, image_folder
from tests.toys import L, assert_same, fit, save_all


class Pooled(L.LightningModule):
    """Its validation loss never improves."""

    def __init__(self, pool=True):
        super().__init__()
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3)] if pool else [nn.Flatten(), nn.Linear(256, 3)]
        self.net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), *head)
        self.trained, self.validated = [], set()

    def training_step(self, batch, batch_idx):
        self.trained.append(tuple(batch["image"].shape[2:]))
        return F.cross_entropy(self.net(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        self.validated.add(tuple(batch["image"].shape[2:]))
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def pictures():
    images = torch.randn(8, 1, 8, 16, generator=torch.Generator().manual_seed(0))
    return (DataLoader([{"image": image, "label": place % 3} for place, image in enumerate(images)], 4),) * 2


@pytest.mark.parametrize("length", [{"max_epochs": 5}, {"max_steps": 10}])
def test_training_images_grow_in_stages_and_validation_has_them_whole(length):
    module, trainer = fit([reg.ProgressiveResizing()], Pooled, pictures, logger=L.loggers.CSVLogger("."), **length)
    assert module.trained == [(5, 10)] * 2 + [(6, 12)] * 4 + [(8, 16)] * 4
    assert module.validated == {(8, 16)}
    assert trainer.callback_metrics["reg/image_scale"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_much_smaller_images_are_filtered_as_pillow_does(dtype):
    image = torch.rand(1, 1, 24, 32).to(dtype)
    expected = Image.fromarray(image[0, 0].float().numpy()).resize((8, 6), Image.Resampling.BILINEAR)
    torch.testing.assert_close(shrunk(image, 0.25)[0, 0], torch.tensor(np.array(expected)).to(dtype))


def test_a_ramp_stays_a_ramp_and_keeps_its_layout():
    ramp = (torch.arange(8) + 0.5).expand(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    small = shrunk(ramp, 0.75)
    torch.testing.assert_close(small, ((torch.arange(6) + 0.5) / 0.75).expand(2, 3, 6, 6))
    assert small.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("patience", [1, 2, 4])
def test_patience_is_counted_only_at_full_size_also_after_a_resume(patience):
    def stack():
        return [reg.EarlyStopping(patience=patience), reg.ProgressiveResizing(until=0.5), reg.ExactResume()]

    _, unbroken = fit([*stack(), save_all(every_n_train_steps=2)], Pooled, pictures, max_epochs=10)
    _, resumed = fit(stack(), Pooled, pictures, max_epochs=10, ckpt_path="checkpoints/step=10.ckpt")
    assert unbroken.current_epoch == resumed.current_epoch == 5 + patience


def test_its_place_among_the_others_does_not_matter():
    def stack():
        return [reg.Mix(3), reg.ProgressiveResizing(), reg.SAM(), reg.EMA(), reg.SWA(0.5)]

    assert_same(fit(stack(), Pooled, pictures)[0], fit(stack()[::-1], Pooled, pictures)[0])


@pytest.mark.parametrize("count", [1, 2])
def test_batches_that_a_loader_gives_again_are_left_as_they_were(count):
    class Uncopied(Pooled):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    def trained(make):
        batches = list(pictures()[0])[:count]
        stack = [reg.Mix(3), reg.LabelSmoothing(3), reg.ProgressiveResizing(input_key=["image"] * 2), reg.SWA(1)]
        module, _ = fit(stack, make, lambda: (DataLoader(batches, None, collate_fn=lambda batch: batch),) * 2)
        assert_same(batches, list(pictures()[0])[:count])
        assert (module.trained[0], module.validated) == ((5, 10), {(8, 16)})
        return module

    assert_same(trained(Uncopied), trained(Pooled))


def test_tune_compares_shares_of_the_run_with_no_resizing():
    recipe = load_recipe("digits", ["regularize.progressive_resizing={}"])
    (grid,) = grids_for("regularize.progressive_resizing.until", recipe)
    assert (grid.values, grid.beyond(0.8)) == ([0, 0.2, 0.4, 0.6, 0.8], None)
    assert "progressive_resizing" not in build_entries(with_values(recipe, {grid.key: 0.0}), "image", {"size": 16})


def test_bf16_starts_when_the_images_are_large_enough_for_it():
    module, seen = reg.LitClassifier("test_resnet", 3, bf16=True), {}
    module.model.conv1.register_forward_hook(
        lambda layer, x, y: seen.update({x[0].shape[-1]: y.dtype}) if layer.training else None
    )
    fit([reg.ProgressiveResizing([0.5])], lambda: module, lambda: reg.ImageDataModule(image_folder("photos"), 32))
    assert seen == {16: torch.float32, 32: torch.bfloat16}


def test_what_it_cannot_work_with_is_named():
    for scales in ([0.75, 0.5], [0.5, 1], []):
        with pytest.raises(reg.InputError, match="should go from small to large, all below 1"):
            reg.ProgressiveResizing(scales)
    with pytest.raises(reg.InputError, match="N×C×H×W"):
        shrunk(torch.zeros(2, 16, 16, 3), 0.5)
    with pytest.raises(reg.InputError, match="empty list"):
        fit([reg.ProgressiveResizing(input_key=[])], Pooled, pictures)
    with pytest.raises(reg.InputError, match="Lightning's EarlyStopping would end the run"):
        fit([reg.ProgressiveResizing(), L.callbacks.EarlyStopping("val_loss")], Pooled, pictures)
    stop = L.callbacks.LambdaCallback(on_train_epoch_end=lambda t, _: setattr(t, "should_stop", True))
    with pytest.warns(UserWarning, match="ended while ProgressiveResizing kept the images small"):
        fit([reg.ProgressiveResizing(), stop], Pooled, pictures)
    with pytest.raises(reg.InputError, match=r"needs float images.*\(12, 6\)"):
        fit([reg.ProgressiveResizing()])
    with pytest.raises(reg.InputError, match="needs the length of the run"):
        fit([reg.ProgressiveResizing()], Pooled, pictures, max_epochs=-1)
    with pytest.raises(RuntimeError, match=r"had shrunk these images to 0\.625"):
        fit([reg.ProgressiveResizing()], lambda: Pooled(pool=False), pictures)


def test_a_recipe_refuses_it_for_a_net_of_one_size(capsys):
    settings = [*SMALL, "model=null", "model.name=test_vit", "data.image_size=32", "regularize.progressive_resizing={}"]
    assert main(["run", "image", f"data.path={image_folder('photos')}", *settings]) == 2
    assert "regularize.progressive_resizing: needs images, and a net for any size" in capsys.readouterr().err
