"""Every file holds what its score says."""

import math
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import lightning_reg as reg
from tests.toys import L, Toy, assert_same, fit, loaders, val_loss, variant, weights


@pytest.mark.parametrize(
    "savers",
    [
        [],
        [{"save_weights_only": True}],
        [{"filename": "{epoch}-{val_loss:.5f}", "save_last": "link"}],
        [{"every_n_train_steps": 3}],
        [{"save_top_k": -1}],
    ],
)
def test_without_a_monitor_the_best_checkpoint_holds_the_restored_weights(savers):
    callbacks = [reg.EMA(0.8), reg.EarlyStopping(patience=3), *(L.callbacks.ModelCheckpoint(**each) for each in savers)]
    module, fitted = fit(callbacks, max_epochs=30, enable_checkpointing=True)
    best, path = min(module.val_losses), Path(fitted.checkpoint_callback.best_model_path)
    assert module.val_losses[-1] > best + 1e-3
    assert fitted.validate(Toy(), loaders()[1], ckpt_path="best", verbose=False)[0]["val_loss"] == pytest.approx(best)
    assert "val_loss" not in path.name or f"{best:.5f}" in path.name
    files = list(path.parent.iterdir())
    assert all(file.exists() for file in files)
    kept = len(module.val_losses) + 1 if savers == [{"save_top_k": -1}] else 1
    assert len([file for file in files if not file.is_symlink()]) == kept


def test_that_checkpoint_still_resumes_from_the_end_of_the_run():
    _, fitted = fit(reg.recommended(), max_epochs=12, enable_checkpointing=True)
    assert fitted.early_stopping_callback.best.epoch < 11
    resumed, _ = fit(reg.recommended(), max_epochs=13, seed=1, ckpt_path=fitted.checkpoint_callback.best_model_path)
    assert resumed.val_losses == fit(reg.recommended(), max_epochs=13)[0].val_losses[12:] != []


@pytest.mark.parametrize("keep", [1, 3, -1])
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 3}, {}),
        ({"every_n_train_steps": 4}, {}),
        ({"every_n_train_steps": 1}, {"val_check_interval": 0.5, "accumulate_grad_batches": 3}),
        ({"train_time_interval": timedelta(microseconds=1)}, {}),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 3}),
        ({"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 2, "max_epochs": 7}),
        ({}, {"max_steps": 18}),
    ],
)
def test_a_save_between_validations_is_filed_under_its_own_score(saving, options, keep):
    saver = L.callbacks.ModelCheckpoint(".", "{step}-{val_loss:.6f}", monitor="val_loss", save_top_k=keep, **saving)
    if saving.get("save_on_train_epoch_end") and "check_val_every_n_epoch" in options:
        saver._every_n_epochs = 2  # or Lightning finds no figure in the first epoch
    fit([reg.EMA(), saver], **{"max_epochs": 5} | options)
    scored = {path: float(score) for path, score in saver.best_k_models.items() if math.isfinite(score)}
    assert len(scored) >= min(3, abs(keep))
    for path, score in scored.items():
        named = float(re.search(r"val_loss=(\d\.\d+)", path)[1])
        assert [val_loss(Toy.load_from_checkpoint(path)), named] == pytest.approx([score] * 2, abs=2e-6)


def test_a_save_that_a_training_figure_ranks_is_not_held_back():
    saver = L.callbacks.ModelCheckpoint(".", "{step}", monitor="train_loss", every_n_train_steps=3, save_top_k=5)
    fit([reg.EMA(), saver])
    assert {path.name for path in Path().iterdir()} == {f"step={step}.ckpt" for step in (3, 6, 9, 12, 15)}


@pytest.mark.parametrize("weights_only", [True, False])
def test_the_modules_own_saving_hook_sees_the_scored_weights(weights_only):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = {"views": self.state_dict(), "copies": weights(self)}

    saver = L.callbacks.ModelCheckpoint(monitor="val_loss", save_weights_only=weights_only)
    module, _ = fit([reg.EMA(), reg.EarlyStopping(), saver], make=variant(on_save_checkpoint=on_save_checkpoint))
    for stored in torch.load(saver.best_model_path)["own"].values():
        assert_same(dict(stored), module)
