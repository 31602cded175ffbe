"""How right the monitor's advice is, what the monitor costs, and how well Monte Carlo dropout's entropy separates."""

import time

import lightning as L
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import lightning_reg as reg
from benchmarks.harness import silent_trainer
from lightning_reg import augment
from lightning_reg.studies.trial import quiet

# The hidden width, the weight decay, and the samples a class, for each verdict.
CASES = {"regularise more": (512, 0.0, 12), "regularise less": (64, 60.0, None), "sound": (128, 0.1, None)}


def perceptron(width: int, dropout: float = 0.0, **options: float) -> reg.LitClassifier:
    layers = [nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)]
    return reg.LitClassifier(nn.Sequential(*layers), 10, lr=0.01, **options)


def advice_is_right(verdict: str, seed: int) -> bool:
    L.seed_everything(seed, verbose=False)
    width, decay, per_class = CASES[verdict]
    data = reg.ImageDataModule(
        "digits", per_class=per_class and 5 * per_class, val_fraction=0.95 if per_class else 0.2, seed=seed
    )
    monitor = reg.OverfitMonitor()
    silent_trainer(max_epochs=30, callbacks=[monitor]).fit(perceptron(width, weight_decay=decay), data)
    return monitor.advice.verdict == verdict


def monitor_share(epochs: int) -> float:
    """Time spent in the monitor's hooks, as a share of a fit of the digits recipe's net."""
    monitor, spent = reg.OverfitMonitor(), []

    def timed(hook):
        def call(*arguments):
            start = time.perf_counter()
            hook(*arguments)
            spent.append(time.perf_counter() - start)

        return call

    for name in (
        "begin",
        "before_batch",
        "on_validation_epoch_start",
        "on_validation_batch_end",
        "on_validation_end",
        "on_train_end",
    ):
        setattr(monitor, name, timed(getattr(monitor, name)))
    data = reg.ImageDataModule("digits", 16, transform=augment.RandAugment(1))
    data.setup()
    module = reg.LitClassifier("small_net", 10, model_args=data.model_args | {"widths": [32, 64]})
    start = time.perf_counter()
    silent_trainer(max_epochs=epochs, callbacks=[monitor]).fit(module, data)
    return sum(spent) / (time.perf_counter() - start)


def entropy_aurocs() -> tuple[float, float]:
    """On the test split of the digits: wrong against right answers, and shuffled pixels against real images."""
    L.seed_everything(0, verbose=False)
    data, module = reg.ImageDataModule("digits", test_fraction=0.5), perceptron(128, 0.3, label_smoothing=0)
    silent_trainer(max_epochs=30).fit(module, data)
    x, y = (torch.cat(parts) for parts in zip(*data.test_dataloader(), strict=True))
    known, foreign = (reg.mc_dropout(module, inputs) for inputs in (x, x.flatten(1)[:, torch.randperm(64)]))
    is_foreign = [0] * len(x) + [1] * len(x)
    wrong = roc_auc_score(known.mean.argmax(1) != y, known.entropy)
    return wrong, roc_auc_score(is_foreign, torch.cat([known.entropy, foreign.entropy]))


if __name__ == "__main__":
    with quiet():
        print("Advice right, of 5:", {verdict: sum(advice_is_right(verdict, s) for s in range(5)) for verdict in CASES})
        print("Entropy AUROC: {:.3f} for wrong answers, {:.3f} for foreign inputs".format(*entropy_aurocs()))
        monitor_share(1)  # loads the compiled kernels
        print("Monitor's share of the fit:", {epochs: f"{monitor_share(epochs):.1%}" for epochs in (10, 30, 100)})
