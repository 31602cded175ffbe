"""Run by two processes at once. Each scenario's result is saved for the tests to compare."""

import sys
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

import lightning_reg as reg
from lightning_reg.nn import sharding
from tests import toys


def whole_weights(module):
    for part in sharding.sharded_modules(module):
        part.reshard()
    return {name: sharding.whole(value).clone() for name, value in module.state_dict().items()}


def table(batch_size):
    return reg.TabularDataModule(
        toys.dataset(60, 0), val_path=toys.dataset(23, 1), test_fraction=0, batch_size=batch_size
    )


def deterministic_stack():
    return [
        reg.EMA(0.8),
        reg.SWA(2),
        reg.EarlyStopping(patience=10),
        reg.WeightPenalty(l1=0.003, l2=0.01),
        reg.MaxNorm(1.5, per="tensor"),
        reg.SpectralNorm(),
        reg.LabelSmoothing(3),
        reg.ExactResume(),
        reg.OverfitMonitor(),
    ]


def classifier(norm=False, **options):
    torch.manual_seed(0)
    return reg.LitClassifier(toys.net(norm, dropout=0), 3, lr=0.05, **options)


def under_muon(processes, **options):
    make, data = partial(classifier, optimizer="muon"), partial(table, 20 // processes)
    return whole_weights(toys.fit(make=make, data=data, devices=processes, max_epochs=1, **options)[0])


def same_global_batch(processes, ckpt_path=None, folder="single", **options):
    callbacks = [*deterministic_stack(), ModelCheckpoint(folder, filename="{step}", save_top_k=-1)]
    data = partial(table, 20 // processes)
    module, trainer = toys.fit(callbacks, make=classifier, data=data, devices=processes, ckpt_path=ckpt_path, **options)
    metrics = {name: value for name, value in trainer.callback_metrics.items() if name.startswith("val_")}
    return {"weights": whole_weights(module), "metrics": metrics}


def fsdp2(sharded_checkpoints=False):
    return ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded_checkpoints)


class Noting(Logger):
    name = version = "noting"

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append(dict(metrics))

    def log_hyperparams(self, *arguments):
        pass


def with_loggers(name, strategy, on_ranks):
    """A run gives only its first process a logger."""
    logger = Noting()
    module, _ = toys.fit(
        [toys.make_callback(name)],
        make=partial(classifier, True),
        data=partial(table, 10),
        devices=2,
        strategy=fsdp2() if strategy == "fsdp2" else strategy,
        logger=logger if torch.distributed.get_rank() in on_ranks else False,
        log_every_n_steps=1,
        max_epochs=2,
    )
    return {"weights": whole_weights(module), "rows": logger.rows}


def scenarios():
    two = {"devices": 2, "strategy": "ddp"}
    for name in toys.CALLBACKS:

        def callbacks(name=name):
            return [toys.make_callback(each) for each in sorted({name, "ExactResume"})]

        module, _ = toys.fit([*callbacks(), ModelCheckpoint(name, filename="{step}", save_top_k=-1)], **two)
        resumed, _ = toys.fit(callbacks(), seed=1, ckpt_path=f"{name}/step=4.ckpt", **two)
        yield (
            name,
            {
                "parameters": dict(module.named_parameters()),
                "weights": toys.weights(module),
                "resumed": toys.weights(resumed),
            },
        )

    yield "ddp", same_global_batch(2, folder="ddp", strategy="ddp")
    yield "fsdp2", same_global_batch(2, folder="fsdp2", strategy=fsdp2())
    yield "fsdp2 resumed", same_global_batch(2, "fsdp2/step=9.ckpt", "again", strategy=fsdp2())
    yield "muon, ddp", under_muon(2, strategy="ddp")
    yield "muon, fsdp2", under_muon(2, strategy=fsdp2())
    same_global_batch(2, folder="shards", strategy=fsdp2(True))
    yield "fsdp2 resumed from shards", same_global_batch(2, "shards/step=9.ckpt", "again", strategy=fsdp2(True))

    # Every callback at once under FSDP2, with BatchNorm, whose statistics differ between the processes.
    everything = [toys.make_callback(name) for name in toys.CALLBACKS]
    module, trainer = toys.fit(
        everything, make=partial(classifier, True), data=partial(table, 10), devices=2, strategy=fsdp2()
    )
    held = [tensor.numel() for tensor in next(c for c in everything if isinstance(c, reg.EMA)).average().values()]
    best = trainer.early_stopping_callback
    yield (
        "fsdp2 with everything",
        {
            "weights": whole_weights(module),
            "score": best.best.score,
            "held": sum(held),
            "best held": sum(map(torch.numel, best.best_weights().values())),
        },
    )

    for strategy in ("ddp", "fsdp2"):
        for name in toys.CALLBACKS:
            yield f"{name}, {strategy}, one logger", with_loggers(name, strategy, on_ranks={0})
            yield f"{name}, {strategy}, two loggers", with_loggers(name, strategy, on_ranks={0, 1})

    class Unsynced(toys.Toy):
        def validation_step(self, batch, batch_idx):
            self.log(
                "val_loss", [[3.0, 1.0, 2.0, 4.0, 0.0], [3.0, 4.0, 1.0, 0.5, 0.0]][self.global_rank][self.current_epoch]
            )

    stopper = reg.EarlyStopping(patience=1)
    module, trainer = toys.fit([stopper], make=Unsynced, max_epochs=5, **two)
    yield "unsynced", {"best": vars(stopper.best), "epochs": trainer.current_epoch, "weights": toys.weights(module)}

    draws = []

    class Drawing(toys.Toy):
        def training_step(self, batch, batch_idx):
            draws.append(torch.rand(()).item())
            return super().training_step(batch, batch_idx)

    for _ in range(2):
        toys.fit([reg.Mix(3)], make=Drawing, max_epochs=1, **two)
    yield "draws", {"within batches": draws, "between": torch.rand(()).item()}

    def odd_loaders():
        return toys.loaders()[0], DataLoader(toys.dataset(23, 1), 11)

    module, trainer = toys.fit(make=classifier, data=odd_loaders, max_epochs=1, **two)
    yield (
        "padded",
        {
            "logged": trainer.callback_metrics["val_loss"].item(),
            "true": module.score(module.outputs(odd_loaders()[1]))["loss"],
        },
    )


if __name__ == "__main__":
    if sys.argv[1] == "scenarios":
        results = dict(scenarios())
        torch.save(results, f"rank{torch.distributed.get_rank()}.pt")
    else:
        result = same_global_batch(2, folder="launched", strategy=sys.argv[1])
        if L.pytorch.utilities.rank_zero_only.rank == 0:
            torch.save(result, Path("launched.pt"))
