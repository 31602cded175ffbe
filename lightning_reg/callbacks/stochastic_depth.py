"""Stochastic depth (Huang et al., 2016), on a schedule."""

from collections.abc import Sequence

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_reg.callbacks.layer_rule import LayerRule
from lightning_reg.core.arguments import Share, checked
from lightning_reg.core.errors import InputError
from lightning_reg.core.strength import Strength
from lightning_reg.engine.run_state import is_compiled
from lightning_reg.engine.step import Step
from lightning_reg.functional.schedules import Schedule
from lightning_reg.nn.overrides import Overrides
from lightning_reg.nn.residual_blocks import find_blocks
from lightning_reg.nn.selection import select_layers
from lightning_reg.nn.stochastic_depth import DroppedBlock

Blocks = str | type[nn.Module] | Sequence[str | type[nn.Module] | nn.Module] | nn.ModuleList | nn.Sequential


class StochasticDepth(LayerRule):
    """Drops residual blocks for some samples of each training batch, and skips their compute. Frozen nets are spared.

    Args:
        rate: The chance of dropping the last block. Block `i` of `n` is dropped at `rate · i/n`.
        schedule: "constant", "ramp_up", "ramp_down", or a function from progress to a share of `rate`.
        blocks: For other nets than timm's, torchvision's and Hugging Face's: the blocks, their class, or glob
            patterns of their names.
    """

    entry = "stochastic_depth"
    rate = Strength(below=1, label="stochastic_depth")

    @checked
    def __init__(self, rate: Share = 0.1, schedule: Schedule = "constant", blocks: Blocks | None = None) -> None:
        self.rate, self.schedule, self.blocks = rate, schedule, blocks
        self.reset()

    def reset(self) -> None:
        self._dropped: list[DroppedBlock] = []

    def apply(self, module: nn.Module, frozen: set[nn.Module], overrides: Overrides) -> None:
        blocks = self._chosen(module, frozen)
        if not blocks:
            raise InputError(
                "StochasticDepth found no residual block that it knows in a net that trains. Name them with `blocks=`: "
                "the modules, their class, or a pattern such as 'net.layers.*'. Of our nets, small_resnet, audio_net "
                "and transformer have such blocks."
            )
        self._dropped = [DroppedBlock(block, overrides) for block in blocks]
        self._is_proven = is_compiled(module)  # a compiled block does not report
        overrides.callback(self.reset)

    def _chosen(self, module: nn.Module, frozen: set[nn.Module]) -> list[nn.Module]:
        if self.blocks is None:
            return [block for block in find_blocks(module) if block not in frozen]
        meant: set[nn.Module] = set()
        for entry in [self.blocks] if isinstance(self.blocks, str | type) else self.blocks:
            named = set(select_layers(module, [entry], "blocks"))
            meant |= named - frozen or named  # an entry that names only frozen blocks means them
        return [block for block in select_layers(module, self.blocks, "blocks") if block in meant]

    def before_batch(self, step: Step) -> None:
        super().before_batch(step)
        rate = self.rate
        for depth, dropped in enumerate(self._dropped, start=1):
            dropped.set_rate(rate * depth / len(self._dropped))
            dropped.is_woken = not dropped.block.training

    def after_forward(self, step: Step) -> None:
        if self._is_proven or (step.output is None and step.module.automatic_optimization):
            return
        self._is_proven = True
        if not any(dropped.has_acted for dropped in self._dropped):
            raise InputError(
                "StochasticDepth can drop none of its blocks: each changes the shape of its input, or `training_step` "
                "does not run it with gradients."
            )

    def after_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for dropped in self._dropped:
            dropped.is_woken = False
