"""Where Lightning opens a checkpoint for us, it unpickles only plain data, whatever its version."""

import os
import pickle
from pathlib import Path

import pytest
import torch

import lightning_reg as reg
from lightning_reg.cli import main
from lightning_reg.engine.loading import plain_data_only
from lightning_reg.runs import resuming
from tests.commands import run, table_file

TABLE = ("tabular", "data.path=t.csv", "data.target=kind", "data.drop=y", "model.widths=[8]", "trainer.max_epochs=1")


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def plant(path):
    torch.save(torch.load(path) | {"extra": Planted()}, path)


@pytest.fixture
def _trained():
    table_file("t.csv")
    run(*TABLE)


@pytest.mark.usefixtures("_trained")
def test_a_resume_refuses_a_checkpoint_that_was_replaced_after_its_check(monkeypatch, capsys):
    read = resuming.read_checkpoint

    def read_and_replace(path):
        checkpoint = read(path)
        plant(path)
        return checkpoint

    monkeypatch.setattr(resuming, "read_checkpoint", read_and_replace)
    assert main(["run", "resume=run", "trainer.max_epochs=2"]) != 0
    assert "UnpicklingError" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.usefixtures("_trained")
def test_our_classes_unpickle_objects_only_when_asked_to():
    plant("run/best.ckpt")
    for kind in (reg.LitClassifier, reg.TabularDataModule):
        with pytest.raises(pickle.UnpicklingError):
            kind.load_from_checkpoint("run/best.ckpt")
    assert not Path("ran").exists()
    module = reg.LitClassifier.load_from_checkpoint("run/best.ckpt", weights_only=False)
    assert Path("ran").exists()
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        module.load_from_checkpoint("run/best.ckpt")


@pytest.mark.parametrize("switch", ["TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"])
def test_the_users_own_switches_are_put_back(switch, monkeypatch):
    monkeypatch.setenv(switch, "yes")
    earlier = dict(os.environ)
    torch.save(Planted(), "planted.pt")
    with pytest.raises(pickle.UnpicklingError), plain_data_only():
        torch.load("planted.pt", weights_only=False)
    assert dict(os.environ) == earlier
