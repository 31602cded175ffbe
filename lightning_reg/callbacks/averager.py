"""What EMA and SWA share: the averages of the weights that train, and their place in a checkpoint."""

from collections import defaultdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_reg.core.errors import InputError
from lightning_reg.core.regularizer import Change
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.run_state import warn
from lightning_reg.nn.average import RunningAverage, start_of_average
from lightning_reg.nn.selection import Patterns, chosen_names
from lightning_reg.nn.weights import Weights


class Averager(Regularizer):
    """Holds tensors and swaps nothing. Whatever it does not hold is evaluated as it is.

    Attributes:
        parts: The averages, in groups that follow the same optimizers and are equally old.
    """

    touches_weights = True

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self.include, self.exclude = include, exclude
        self.reset()

    def reset(self) -> None:
        self.count: Any = 0  # becomes a tensor on the device when `applied` is one
        self.parts: list[RunningAverage] = []
        self._stored: dict[str, Any] | None = None

    def has_started(self) -> bool:
        return self.count > 0

    def follow(self, change: Change) -> None:
        self.regroup(self.wanted(), change.fresh)

    def wanted(self) -> dict[str, tuple[int, ...]]:
        """Return the weights to average, each with the places of the optimizers that it follows."""
        owner = self.keeper.owner
        chosen = chosen_names(owner.weights.layers, self.include, self.exclude)
        moving = owner.changes.trained | owner.changes.statistics
        if owner.changes.optimized and not chosen - owner.weights.buffer_names:
            raise InputError(f"`include` and `exclude` leave {type(self).__name__} no weight to average.")
        others = self._averaging_themselves()
        names = (name for name in owner.weights.layers if name in chosen and name in moving)
        return {name: moving[name] for name in names if others.isdisjoint(moving[name])}

    def _averaging_themselves(self) -> set[int]:
        """A schedule-free optimizer moves the weights to an average of its own when its `eval` is called."""
        optimizers = enumerate(self.keeper.trainer.optimizers)
        return {place for place, optimizer in optimizers if hasattr(optimizer, "train") and hasattr(optimizer, "eval")}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step and not self.wanted() and not self._averaging_themselves():
            warn(trainer, f"{type(self).__name__} averaged nothing: no optimizer trained any of its weights.")

    def regroup(self, wanted: dict[str, tuple[int, ...]], fresh: set[str]) -> None:
        """Start averages for weights that have none. Those of `fresh` layers warm up anew."""
        live = self.keeper.owner.weights
        held = {name: (value, int(part.count)) for part in self.parts for name, value in part.weights.items()}
        if self._stored is not None:
            values, counts = live.scatter(self._stored["average"] or {}), self._stored.get("counts", {})
            held = {
                name: (start_of_average(values[name], live.tensors([name])[0]), counts.get(name, self.count))
                for name in values.keys() & wanted.keys()
            }
        held = {name: held[name] for name in wanted if name in held and name not in fresh}
        ages: dict[tuple[int, ...], int] = defaultdict(int)
        for name, (_, count) in held.items():
            ages[wanted[name]] = max(ages[wanted[name]], count)
        groups: dict[tuple[tuple[int, ...], int], Weights] = defaultdict(dict)
        for name, tensor in zip(wanted, live.tensors(wanted), strict=True):
            # An unfrozen weight had this value all along, so its average is as old as its optimizer's others.
            age = 0 if name in fresh else ages[wanted[name]]
            value, count = held[name] if name in held else (start_of_average(tensor, tensor), age)
            groups[wanted[name], count][name] = value
        self.parts = [RunningAverage(live, weights, *key) for key, weights in groups.items()]
        self._stored = None

    def average(self) -> Weights | None:
        return self._held() if self.has_started() else None

    def _held(self) -> Weights:
        return {name: value for part in self.parts for name, value in part.weights.items()}

    def state_dict(self) -> dict[str, Any]:
        if self._stored is not None:
            return self._stored
        count = int(self.count)
        return {
            "count": count,
            "average": self.keeper.owner.weights.gather(self._held()) if self.parts else None,
            "counts": {name: own for part in self.parts if (own := int(part.count)) != count for name in part.weights},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.count, self._stored, self.parts = state_dict["count"], state_dict, []
