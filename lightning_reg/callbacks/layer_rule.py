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
        with Overrides() as tried:  # so that a module with no such layer is refused at once
            self.apply(pl_module, set(), tried)
        self._applied = Overrides()
        self._frozen: set[nn.Module] | None = None
        self._is_stale = True
        overrides.callback(self._applied.undo)
        overrides.callback(setattr, self, "_frozen", None)

    def follow(self, change: Change) -> None:
        self._is_stale = True
        if change.fresh or change.is_reshaped:
            self._frozen = None

    def before_batch(self, step: Step) -> None:
        if not self._is_stale:
            return
        self._is_stale = False
        frozen = frozen_layers(step.module, self.keeper.owner.optimized_ids())
        if frozen != self._frozen:
            self._frozen = frozen
            self._applied.undo()
            self.apply(step.module, frozen, self._applied)
