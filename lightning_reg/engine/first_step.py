"""A mistake that only shows once the module runs: dropout ahead of BatchNorm."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_reg.core.errors import RegularizationWarning
from lightning_reg.engine.run_state import is_compiled
from lightning_reg.nn.batch_norm import BatchNorm
from lightning_reg.nn.dropout import Dropout


class FirstStepCheck:
    """Watches one training step. A compiled module is not watched, as that would compile it twice."""

    def __init__(self, module: LightningModule) -> None:
        self._watching = ExitStack()
        self._dropouts: dict[Any, str] = {}  # by their nodes in the graph of gradients
        self._searched: set[Any] = set()
        self._warned = not module.trainer.is_global_zero
        if is_compiled(module):
            return
        for name, layer in module.named_modules():
            if isinstance(layer, Dropout | BatchNorm):
                self._watching.callback(layer.register_forward_hook(partial(self._on_layer, name)).remove)

    def stop(self) -> None:
        self._watching.close()

    def _on_layer(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if not layer.training or self._warned or not isinstance(output, Tensor):
            return
        if isinstance(layer, Dropout):
            self._dropouts |= {output.grad_fn: name} if layer.p and output.grad_fn else {}
        elif self._dropouts and (dropout := self._dropout_behind(output.grad_fn)):
            self._warned = True
            warnings.warn(
                f"The dropout {dropout!r} feeds the BatchNorm {name!r}, whose statistics then do not fit "
                "evaluation. Dropout works better after the last BatchNorm.",
                RegularizationWarning,
                stacklevel=1,
            )

    def _dropout_behind(self, start: Any) -> str | None:
        pending = [start]
        while pending:
            if (node := pending.pop()) in self._dropouts:
                return self._dropouts[node]
            if node is not None and node not in self._searched:
                self._searched.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return None
