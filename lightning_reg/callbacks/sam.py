"""Sharpness-aware minimisation."""

from functools import partial, update_wrapper
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_reg.callbacks.base import Regularizer
from lightning_reg.core.arguments import Positive, checked
from lightning_reg.core.errors import InputError
from lightning_reg.engine.batches import copied
from lightning_reg.engine.rehearsal import ignore
from lightning_reg.nn import sharding
from lightning_reg.nn.overrides import Overrides


class SAM(Regularizer):
    """Gives any optimizer the gradient from `rho` uphill of the weights. Each batch takes two passes.

    Under gradient accumulation each batch finds its own uphill direction.
    """

    order = 25
    touches_weights = True

    @checked
    def __init__(self, rho: Positive = 0.05) -> None:
        self.rho = rho
        self.reset()

    def reset(self) -> None:
        self._call: Any = None  # None during the second pass
        self._step: Any = None
        self._accumulated: list[tuple[Tensor, Tensor | None]] = []

    def attach(self, trainer: Trainer, pl_module: LightningModule, overrides: Overrides) -> None:
        if not pl_module.automatic_optimization:
            raise InputError("SAM runs `training_step` a second time, so it needs automatic optimisation.")
        overrides.set(self, "_step", pl_module.training_step)
        overrides.set(pl_module, "training_step", update_wrapper(partial(self._first_pass), pl_module.training_step))

    def _first_pass(self, *arguments: Any, **more: Any) -> Any:
        self._call = copied((arguments, more))  # a step may take its batch apart
        return self._step(*arguments, **more)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._call is not None:
            weights = (weight for group in trainer.optimizers[0].param_groups for weight in group["params"])
            # Copies, because under DDP a gradient can be a view of a bucket that the next pass overwrites.
            self._accumulated = [(w, None if w.grad is None else w.grad.clone()) for w in weights]
            trainer.optimizers[0].zero_grad()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        weights = self.keeper.owner.weights
        before = weights.copy()  # buffers too: BatchNorm statistics belong to the first pass
        try:
            self._climb()
            with Overrides() as overrides:
                overrides.set(pl_module, "log", ignore)
                overrides.set(pl_module, "training_step", self._step)
                output: Any = trainer.strategy.training_step(*call[0], **call[1])
            loss = output if isinstance(output, Tensor) else output["loss"]
            trainer.strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])
        finally:
            weights.write(before)

    @torch.no_grad()
    def _climb(self) -> None:
        moved = {weight: weight.grad for weight, _ in self._accumulated if weight.grad is not None}
        norm = sharding.whole(torch.nn.utils.get_total_norm(list(moved.values())))
        steps = torch._foreach_mul(list(map(sharding.local, moved.values())), self.rho / (norm + 1e-12))
        torch._foreach_add_(list(map(sharding.local, moved)), steps)
        for weight, gradient in self._accumulated:
            weight.grad = gradient
        self._accumulated = []

    def strength(self) -> dict[str, float | Tensor]:
        return {"sam_rho": self.rho}
