"""A user's own module and data, small enough to train hundreds of times."""

import os
from importlib import import_module

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_reg as reg
from lightning_reg.engine.loading import plain_data_only

# `nox` runs the callbacks' suites under each of Lightning's two names.
L = import_module(os.environ.get("LIGHTNING_REG_PACKAGE", "lightning.pytorch"))
CLASSES = 3


class Block(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width) if norm else nn.Identity(), nn.Tanh()
        )

    def forward(self, x):
        return x + self.branch(x)


def net(norm=True, dropout=0.1):
    return nn.Sequential(nn.Linear(6, 8), Block(8, norm), Block(8, norm), nn.Dropout(dropout), nn.Linear(8, CLASSES))


class Toy(L.LightningModule):
    def __init__(self, norm=True, dropout=0.1, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = net(norm, dropout)
        self.val_losses = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val_loss", F.cross_entropy(logits, y), sync_dist=True)
        self.log("val_acc", (logits.argmax(1) == y).float().mean(), sync_dist=True)

    test_step = validation_step

    def on_validation_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.val_losses.append(float(self.trainer.callback_metrics["val_loss"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def dataset(count, seed):
    """Labels that are partly noise, so that the validation loss has a best epoch before the last."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator)
    return TensorDataset(x, (x[:, :CLASSES] + torch.randn(count, CLASSES, generator=generator)).argmax(1))


def loaders(batch_size=12, shuffle=True, count=48, **options):
    return DataLoader(dataset(count, 0), batch_size, shuffle=shuffle, **options), DataLoader(dataset(40, 1), 20)


def trainer(callbacks=(), **options):
    callbacks = list(callbacks)
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, L.callbacks.Checkpoint) for c in callbacks),
        "max_epochs": None if "max_steps" in options else 4,
    }
    return L.Trainer(callbacks=callbacks, **defaults | options)


def fit(callbacks=(), make=Toy, data=loaders, seed=0, ckpt_path=None, **options):
    L.seed_everything(seed, verbose=False)
    module = make()
    data = data()
    is_ours = isinstance(module, reg.LitModule) or type(data).__module__.startswith("lightning_reg")
    if is_ours and L.__name__ != "lightning.pytorch":
        pytest.skip("our modules and DataModules are written for lightning.pytorch")
    fitted = trainer(callbacks, **options)
    with plain_data_only():
        fitted.fit(module, *data if isinstance(data, tuple) else [data], ckpt_path=ckpt_path)
    return module, fitted


def val_loss(module):
    with torch.no_grad():
        x, y = dataset(40, 1).tensors
        return float(F.cross_entropy(module.eval()(x), y))


def weights(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


def assert_same(first, second, **tolerance):
    first, second = (weights(side) if isinstance(side, nn.Module) else side for side in (first, second))
    torch.testing.assert_close(first, second, **tolerance or {"rtol": 0, "atol": 0})


def differ(first, second):
    return any(not torch.equal(a, b) for a, b in zip(weights(first).values(), weights(second).values(), strict=True))


class Record(L.Callback):
    """Keeps the weights that the module holds in each call of one hook."""

    def __init__(self, hook):
        self.seen = []
        setattr(self, hook, lambda trainer, module, *args: trainer.sanity_checking or self.seen.append(weights(module)))


def variant(base=Toy, **methods):
    """Return a module class with some methods of its own."""
    return type(base.__name__, (base,), methods)


def save_all(**options):
    return L.callbacks.ModelCheckpoint("checkpoints", filename="{step}", save_top_k=-1, **options)


# A callback that needs no arguments joins the suites over every callback without an entry here.
_ARGUMENTS = {
    "SWA": {"start": 0.5},
    "EarlyStopping": {"patience": 100},
    "StochasticDepth": {"rate": 0.5, "schedule": "ramp_up", "blocks": Block},
    "DropoutSchedule": {"rate": 0.4, "schedule": "ramp_down"},
    "GhostBatchNorm": {"size": 3},
    "WeightPenalty": {"l1": 0.01, "l2": 0.01},
    "MaxNorm": {"radius": 0.7},
    "Mix": {"num_classes": CLASSES},
    "LabelSmoothing": {"num_classes": CLASSES},
}


CALLBACKS = [n for n in reg.__all__ if n[0].isupper() and issubclass(getattr(reg, n), lightning.Callback)]
CALLBACKS.remove("Regularizer")
CALLBACKS.remove("ProgressiveResizing")  # the toy has no images


def make_callback(name):
    return getattr(reg, name)(**_ARGUMENTS.get(name, {}))
