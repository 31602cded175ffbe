"""Dropout (Srivastava et al., 2014), on a schedule."""

from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_reg.callbacks.layer_rule import LayerRule
from lightning_reg.core.arguments import Share, checked
from lightning_reg.core.errors import InputError
from lightning_reg.core.strength import Strength, levels_of
from lightning_reg.engine.run_state import is_checking, is_compiled
from lightning_reg.engine.step import Step
from lightning_reg.functional.schedules import Schedule
from lightning_reg.nn.dropout import find_dropout
from lightning_reg.nn.dropout_switch import DropoutSwitch
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.selection import Patterns, listed, matching

# A compiled graph holds its dropout rate as a constant, so under `torch.compile` a schedule has this many steps.
_COMPILED_LEVELS = 4


class DropoutSchedule(LayerRule):
    """Sets the dropout of the nets that train, for the length of the fit, also in a net that is in evaluation mode.

    Args:
        rate: The full rate.
        schedule: "constant", "ramp_up", "ramp_down", or a function from progress to a share of `rate`.
        include: Glob patterns of the layers to set; by default all but those of frozen nets.
        exclude: Glob patterns of layers to leave alone.
    """

    entry = "dropout"
    rate = Strength(below=1, label="dropout")

    @checked
    def __init__(
        self, rate: Share, schedule: Schedule = "constant", *, include: Patterns = None, exclude: Patterns = None
    ) -> None:
        self.rate, self.schedule, self.include, self.exclude = rate, schedule, include, exclude
        self.reset()

    def reset(self) -> None:
        self._names: list[str] = []
        self._switch: DropoutSwitch | None = None

    def apply(self, module: nn.Module, frozen: set[nn.Module], overrides: Overrides) -> None:
        sites = find_dropout(module)
        training = {name for name, site in sites.items() if site.layers[0] not in frozen}
        names = training
        if sites and self.include:  # a pattern that names only frozen layers means them
            matches = (matching(sites, pattern, "include") for pattern in listed(self.include))
            names = {name for found in matches for name in found & training or found}
        if sites and self.exclude:
            names = names - matching(sites, self.exclude, "exclude")
        if not names:
            raise InputError(
                "DropoutSchedule found no dropout to set in a net that trains. Give the model an `nn.Dropout`, name a "
                "frozen net with `include`, or go without (in a recipe, regularize.dropout=null)."
            )
        self._names, self._compiled = sorted(names), is_compiled(module)
        self._switch = DropoutSwitch([sites[name] for name in self._names], watches=not self._compiled)
        overrides.callback(setattr, self, "_switch", None)
        overrides.callback(self._switch.remove)
        if self._compiled:
            # Room for each level, in a full and in a short batch.
            config = torch._dynamo.config
            overrides.callback(setattr, config, "recompile_limit", config.recompile_limit)
            config.recompile_limit = max(config.recompile_limit, 8 + 2 * _COMPILED_LEVELS)

    def before_batch(self, step: Step) -> None:
        super().before_batch(step)
        if self._compiled:
            levels = levels_of(self)
            levels.scheduled = round(levels.scheduled * _COMPILED_LEVELS) / _COMPILED_LEVELS
        if self._switch:
            self._switch.turn_on(self.rate)

    def after_forward(self, step: Step) -> None:
        if self._switch and step.output is not None and self._switch.was_idle():
            raise InputError(
                "DropoutSchedule cannot act: `training_step` runs none of its layers in training mode, with gradients."
            )

    def after_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._switch:
            self._switch.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._switch and is_checking(trainer):
            self._switch.set(self._full_rate())  # always the same, so that evaluation is compiled once

    def _full_rate(self) -> float:
        levels = levels_of(self)
        return levels.full["rate"] * levels.eased

    def dropout_rates(self) -> Mapping[str, float]:
        return dict.fromkeys(self._names, self._full_rate())
