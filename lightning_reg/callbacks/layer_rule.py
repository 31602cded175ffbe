"""What the regularisers share that change layers for the length of a fit."""

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_reg.core.regularizer import Change
from lightning_reg.engine.regularizer import Regularizer
from lightning_reg.engine.step import Step
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.parts import frozen_layers


class LayerRule(Regularizer):
    """Chooses its layers at the first step, and again after layers have been unfrozen, added or replaced."""

    phase = "layers"

    def apply(self, module: nn.Module, frozen: set[nn.Module], overrides: Overrides) -> None:
        """Change the layers through `overrides`. Those in `frozen` belong to nets in which nothing trains."""
        raise NotImplementedError

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        self._applied, self._is_stale = Overrides(), True
        overrides.callback(self._applied.undo)

    def follow(self, change: Change) -> None:
        self._is_stale = True

    def before_batch(self, step: Step) -> None:
        if self._is_stale:
            self._is_stale = False
            self._applied.undo()
            self.apply(step.module, frozen_layers(step.module, self.keeper.owner.trained_ids()), self._applied)
