import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import lightning_reg as reg
from tests.toys import Toy, assert_same, differ, fit, loaders, save_all


class Noisy(Toy):
    """Draws from every global generator, and follows the validation loss with its rate."""

    def training_step(self, batch, batch_idx):
        return super().training_step([batch[0] + random.random() * np.random.rand(), batch[1]], batch_idx)  # noqa: NPY002

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.5)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss", "strict": False},
        }


def stack():
    return [reg.ExactResume(), reg.EMA(0.8), reg.EarlyStopping(patience=100)]


def test_without_it_a_resumed_run_differs():
    unbroken, _ = fit([save_all()])
    assert differ(fit(seed=1, ckpt_path="checkpoints/step=8.ckpt")[0], unbroken)


@pytest.mark.parametrize(
    "data",
    [
        loaders,
        partial(loaders, num_workers=1),
        partial(loaders, num_workers=1, persistent_workers=True),
        lambda: loaders(generator=torch.Generator().manual_seed(5)),
    ],
    ids=["plain", "workers", "persistent workers", "own generator"],
)
@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_steps": 16}])
def test_any_loader_resumes_at_an_epoch_boundary(data, length):
    unbroken, _ = fit([*stack(), save_all()], make=Noisy, data=data, **length)
    resumed, _ = fit(stack(), make=Noisy, data=data, seed=1, ckpt_path="checkpoints/step=8.ckpt", **length)
    assert resumed.val_losses == unbroken.val_losses[2:]
    assert_same(resumed, unbroken)


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 4}, {}),
        ({"save_on_train_epoch_end": False}, {}),
        ({"every_n_train_steps": 4}, {"check_val_every_n_epoch": 2}),
    ],
    ids=["before validation", "after validation", "with no validation due"],
)
def test_a_checkpoint_on_an_epochs_last_batch_finishes_that_epoch(saving, options):
    unbroken, _ = fit([*stack(), save_all(**saving)], make=Noisy, **options)
    for step in (4, 8, 16):
        resumed, fitted = fit(stack(), make=Noisy, seed=1, ckpt_path=f"checkpoints/step={step}.ckpt", **options)
        assert fitted.global_step == 16
        assert resumed.val_losses == unbroken.val_losses[len(unbroken.val_losses) - len(resumed.val_losses) :]
        assert_same(resumed, unbroken)


def images(workers=0):
    generator = torch.Generator().manual_seed(0)
    pictures = TensorDataset(
        torch.randint(256, (54, 3, 8, 8), generator=generator, dtype=torch.uint8), torch.arange(54) % 3
    )
    transform = [reg.augment.RandomCrop(8, padding=1), reg.augment.RandAugment()]
    return reg.ImageDataModule(pictures, batch_size=8, transform=transform, num_workers=workers)


def classifier(**options):
    return reg.LitClassifier("small_net", 3, model_args={"widths": [8], "dropout": 0.2}, weight_decay=0, **options)


def full_stack():
    return [*stack(), reg.Mix(3), reg.SWA(1), reg.ProgressiveResizing()]


@pytest.mark.parametrize(
    ("saving", "options", "workers"),
    [
        ({"every_n_train_steps": 1}, {}, 0),
        ({"every_n_train_steps": 4}, {}, 2),
        ({"every_n_train_steps": 2}, {"val_check_interval": 2}, 0),
        ({}, {"val_check_interval": 2}, 0),
        ({}, {"val_check_interval": 3, "accumulate_grad_batches": 2}, 0),
        ({}, {"val_check_interval": 4, "check_val_every_n_epoch": None}, 0),
    ],
    ids=["each step", "workers", "validation due", "validation done", "gradients pending", "validation across epochs"],
)
def test_our_data_resumes_in_the_middle_of_an_epoch(saving, options, workers):
    run = partial(fit, make=classifier, max_epochs=3, **options)
    unbroken, first = run([*full_stack(), save_all(**saving)], data=images)
    saved = sorted(Path("checkpoints").iterdir())
    assert len(saved) >= 3
    for path in saved:
        resumed, second = run(full_stack(), data=partial(images, workers), seed=1, ckpt_path=path)
        assert_same(resumed, unbroken)
        assert_same(second.optimizers[0].state_dict()["state"], first.optimizers[0].state_dict()["state"])
        assert second.early_stopping_callback.wait_count == first.early_stopping_callback.wait_count


def test_a_run_cut_by_max_steps_goes_on_in_the_same_epoch():
    run = partial(fit, make=partial(classifier, schedule="constant"), data=images, max_epochs=2)
    run([*stack(), save_all()], max_steps=7)
    resumed, fitted = run(stack(), seed=1, ckpt_path="checkpoints/step=7.ckpt")
    unbroken, whole = run(stack())
    assert fitted.global_step == whole.global_step
    assert_same(fitted.optimizers[0].state_dict()["state"], whole.optimizers[0].state_dict()["state"])
    assert_same(resumed, unbroken)


def test_a_save_that_fails_partway_leaves_the_earlier_checkpoint_whole():
    class Unwritable:
        def __reduce__(self):
            raise OSError("No space left on device")

    module, fitted = fit([reg.ExactResume()])
    fitted.save_checkpoint("last.ckpt")
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(bad=Unwritable())
    with pytest.raises(OSError, match="No space"):
        fitted.save_checkpoint("last.ckpt")
    assert_same(Toy.load_from_checkpoint("last.ckpt"), module)
    assert [path.name for path in Path().iterdir()] == ["last.ckpt"]
