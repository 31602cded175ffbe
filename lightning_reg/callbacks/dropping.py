"""Stochastic depth and dropout, on a schedule."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_reg.callbacks.base import Regularizer, progress, require_length
from lightning_reg.core.arguments import Share, checked
from lightning_reg.core.errors import InputError
from lightning_reg.engine.first_step import is_compiled
from lightning_reg.functional.schedules import Schedule, share_at
from lightning_reg.nn.dropout import DropoutSite, find_dropout
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.selection import Patterns, matching, select_layers
from lightning_reg.nn.stochastic_depth import DroppedBlock, find_blocks

Blocks = str | type[nn.Module] | Sequence[str | type[nn.Module] | nn.Module] | nn.ModuleList | nn.Sequential

# A compiled graph holds its dropout rate as a constant, so under `torch.compile` a schedule has this many steps.
_COMPILED_LEVELS = 4


class _ScheduledRate(Regularizer):
    rate: float
    schedule: Schedule
    current_rate = 0.0

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.schedule != "constant":
            require_length(trainer, f"The schedule of {type(self).__name__}")

    def _share(self, trainer: Trainer) -> float:
        return share_at(self.schedule, progress(trainer, within_batch=0.5))


class StochasticDepth(_ScheduledRate):
    """Drops residual blocks for some samples of each training batch, and skips their compute.

    Args:
        rate: The chance of dropping the last block. Block `i` of `n` is dropped at `rate · i/n`.
        schedule: "constant", "ramp_up", "ramp_down", or a function from progress to a share of `rate`.
        blocks: For nets that are not timm's: the blocks, their class, or glob patterns of their names.
    """

    order = 20

    @checked
    def __init__(self, rate: Share = 0.1, schedule: Schedule = "constant", blocks: Blocks | None = None) -> None:
        self.rate, self.schedule, self.blocks = rate, schedule, blocks
        self.reset()

    def reset(self) -> None:
        self._dropped: list[DroppedBlock] = []
        self._changes_shape: list[bool] = []

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        blocks = find_blocks(pl_module) if self.blocks is None else select_layers(pl_module, self.blocks, "blocks")
        if not blocks:
            raise InputError(
                "StochasticDepth found no residual block that it knows. Name them with `blocks=`: the modules, "
                "their class, or a pattern such as 'net.layers.*'. Of our nets, small_resnet, audio_net and "
                "transformer have such blocks."
            )
        self._dropped = [DroppedBlock(block, overrides) for block in blocks]

    def begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().begin(trainer, pl_module)
        if len(self._changes_shape) == len(self._dropped):
            for block, changes_shape in zip(self._dropped, self._changes_shape, strict=True):
                block.changes_shape = changes_shape

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        if all(block.changes_shape and not block.has_slots for block in self._dropped):
            raise InputError("StochasticDepth can drop none of the `blocks`: each changes the shape of its input.")
        self.current_rate = self.rate * self._share(trainer)
        for depth, block in enumerate(self._dropped, start=1):
            block.set_rate(self.current_rate * depth / len(self._dropped))

    def strength(self) -> dict[str, float | Tensor]:
        return {"stochastic_depth": self.current_rate}

    def state_dict(self) -> dict[str, Any]:
        # Finding this out again would run a block twice, and a resumed run's statistics would differ.
        return {"changes_shape": [block.changes_shape for block in self._dropped]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._changes_shape = state_dict["changes_shape"]


class DropoutSchedule(_ScheduledRate):
    """Sets the module's dropout for the length of the fit: layers, attention, and timm's `drop_rate`.

    Args:
        rate: The full rate.
        schedule: "constant", "ramp_up", "ramp_down", or a function from progress to a share of `rate`.
        include: Glob patterns of the layers to set; by default all.
        exclude: Glob patterns of layers to leave alone.
    """

    order = 21

    @checked
    def __init__(
        self, rate: Share, schedule: Schedule = "constant", *, include: Patterns = None, exclude: Patterns = None
    ) -> None:
        self.rate, self.schedule, self.include, self.exclude = rate, schedule, include, exclude
        self.reset()

    def reset(self) -> None:
        self._sites: list[DropoutSite] = []
        self.dropout_rates: dict[str, float] = {}  # our modules store these, for Monte Carlo dropout

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        sites = find_dropout(pl_module)
        names = matching(sites, self.include, "include") if sites and self.include else set(sites)
        names -= matching(sites, self.exclude, "exclude") if sites and self.exclude else set()
        if not names:
            raise InputError(
                "DropoutSchedule found no dropout to set. Give the model an `nn.Dropout`, or go without (in a "
                "recipe, regularize.dropout=null)."
            )
        self._sites = [sites[name] for name in names]
        self.dropout_rates = dict.fromkeys(sorted(names), self.rate)
        self._compiled = is_compiled(pl_module)
        for layer, attribute in self._sites:
            overrides.set(layer, attribute, self.rate)

    def before_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        share = self._share(trainer)
        if self._compiled and self.schedule != "constant":
            share = round(share * _COMPILED_LEVELS) / _COMPILED_LEVELS
        self.current_rate = self.rate * share
        self._set(self.current_rate)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._set(self.rate)  # always the same, so that evaluation is compiled once

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._compiled:
            # Room for each level, in a full and in a short batch.
            config = torch._dynamo.config
            config.recompile_limit = max(config.recompile_limit, 8 + 2 * _COMPILED_LEVELS)

    def _set(self, rate: float) -> None:
        for layer, attribute in self._sites:
            vars(layer)[attribute] = rate  # `setattr` on a module is slow enough to show

    def strength(self) -> dict[str, float | Tensor]:
        return {"dropout": self.current_rate}
