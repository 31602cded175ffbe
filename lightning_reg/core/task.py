"""The contract for what is learnt. The tasks themselves are in `tasks/`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from lightning_reg.core.metric_names import Mode

if TYPE_CHECKING:
    from torchmetrics import Metric


@dataclass
class Target:
    """A batch's labels, with the mixing and the smoothing that their loss is to apply."""

    labels: Tensor
    partners: Tensor | None = None  # the labels of the samples that were mixed in
    shares: Tensor | None = None  # the partners', in the labels' shape
    smoothing: float | None = None  # None leaves it to the loss

    def blended(self) -> Tensor:
        """Return the mix of labels that are numbers or probabilities."""
        if self.partners is None or self.shares is None:
            return self.labels
        return self.labels.lerp(self.partners, self.shares.to(self.labels))


@dataclass
class Answers:
    """What a batch of outputs means. What does not apply is None."""

    prediction: np.ndarray
    confidence: np.ndarray | None = None
    spread: np.ndarray | None = None
    probabilities: np.ndarray | None = None


class Task(ABC):
    """All that differs between classification, regression and their kin.

    Args:
        settings: The module's hyperparameters. A task reads its own from them at each use, and writes what it
            learns from the data into them, so that a checkpoint holds it.
    """

    name: ClassVar[str]
    # The setting that holds the number of the net's outputs.
    size_setting: ClassVar[str]
    # Every metric, with the direction in which it gets better.
    modes: ClassVar[Mapping[str, Mode]]
    # The metrics that sum up a run, in words. Studies compare by the first.
    headline: ClassVar[Mapping[str, str]]
    # The metrics whose course the report draws, with their titles.
    curves: ClassVar[Mapping[str, str]] = {"loss": "Loss"}
    # Whether the outputs are logits, which can be smoothed.
    has_classes: ClassVar[bool] = True
    # Whether the outputs of a whole split fit into memory.
    keeps_outputs: ClassVar[bool] = True

    def __init__(self, settings: MutableMapping[str, Any]) -> None:
        self.settings = settings

    def prepare(self, training_targets: np.ndarray | None) -> None:  # noqa: B027
        """A fit is being set up. The targets are those of one of our DataModules, or None."""

    def begin(self, training_targets: np.ndarray | None) -> None:  # noqa: B027
        """Training starts, and the weights will change."""

    def adopt(self, stored: Mapping[str, Any]) -> None:  # noqa: B027
        """Take over those of a checkpoint's settings that belong to its weights."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Target) -> Tensor:
        """Return the training loss, mixed and smoothed as `target` asks."""

    @abstractmethod
    def metrics(self, for_test: bool) -> dict[str, "Metric"]:
        """Return new metrics, "loss" among them."""

    @abstractmethod
    def update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        """Add a batch to `metrics`."""

    def trivial_loss(self, targets: Tensor) -> float | None:
        """Return the loss of the best constant answer, if it is not the entropy of the labels."""
        return None

    def in_units(self, outputs: Tensor) -> Tensor:
        """Turn the net's outputs into the module's."""
        return outputs

    def calibrate(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Fit the calibration on validation data, and return the settings that it changed."""
        return {}

    def calibrated(self, outputs: Tensor) -> Tensor:
        """Return the module's outputs as they are tested and predicted. Validation scores them as they are."""
        return outputs

    @abstractmethod
    def answers(self, mean: np.ndarray, spread: np.ndarray | None, names: Sequence[str] | None) -> Answers:
        """Read the probabilities, or the values, of a batch. `spread` is their deviation over several passes."""

    def pictures(self, outputs: Tensor, targets: Tensor, names: Sequence[str] | None) -> dict[str, Any]:
        """Return the report's figures by name, from the outputs before calibration."""
        return {}


class TaskModule:
    """A module that can score batches itself, because it knows its task."""

    task: Task

    def outputs(self, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the outputs and targets of each batch in evaluation mode, without a Trainer."""
        raise NotImplementedError

    def score(self, pairs: Iterable[tuple[Tensor, Tensor]], across_processes: bool = False) -> dict[str, float]:
        """Return the loss and the metrics of pairs from `outputs`."""
        raise NotImplementedError
