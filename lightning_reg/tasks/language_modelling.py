"""The next token at each place of a text."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_reg.core.metric_names import Mode
from lightning_reg.core.task import Answers, Target, Task
from lightning_reg.functional.targets import IGNORE_INDEX
from lightning_reg.tasks.classification import likeliest
from lightning_reg.tasks.metrics import Mean, Perplexity


class LanguageModelling(Task):
    name = "language modelling"
    size_setting = "vocab_size"
    modes: ClassVar[Mapping[str, Mode]] = {"loss": "min", "perplexity": "min", "token_acc": "max"}
    headline: ClassVar[Mapping[str, str]] = {"loss": "loss", "perplexity": "perplexity"}
    keeps_outputs = False

    def loss(self, outputs: Tensor, target: Target) -> Tensor:
        smoothing = self.settings["label_smoothing"] if target.smoothing is None else target.smoothing
        return _token_loss(outputs, target.labels, smoothing)

    def metrics(self, for_test: bool) -> dict[str, Metric]:
        return {"loss": Mean(), "perplexity": Perplexity(), "token_acc": Mean()}

    def update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        tokens = (targets != IGNORE_INDEX).sum()
        loss = _token_loss(outputs, targets)
        metrics["loss"].update(loss, tokens)
        metrics["perplexity"].update(loss, tokens)
        metrics["token_acc"].update((outputs.argmax(dim=-1) == targets).sum() / tokens, tokens)

    def answers(self, mean: np.ndarray, spread: np.ndarray | None, names: Sequence[str] | None) -> Answers:
        return likeliest(mean, spread, names)


def _token_loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), label_smoothing=smoothing)
