"""Mistakes that only show once the module runs: smoothing twice, and dropout ahead of BatchNorm."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_reg.core.errors import InputError, RegularizationWarning
from lightning_reg.nn.batch_norm import BatchNorm
from lightning_reg.nn.dropout import Dropout


def is_compiled(module: nn.Module) -> bool:
    return getattr(module, "_compiler_ctx", None) is not None or any(
        hasattr(layer, "_orig_mod") or layer._compiled_call_impl is not None for layer in module.modules()
    )


def _refuse_second_smoothing(where: str, epsilon: float) -> None:
    if epsilon:
        raise InputError(
            f"Labels would be smoothed twice: by the LabelSmoothing callback, and by {epsilon} in {where}. "
            "Remove one of the two."
        )


class _LossWatch(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy:
            _refuse_second_smoothing("F.cross_entropy", kwargs["label_smoothing"])
        return func(*args, **(kwargs or {}))


class FirstStepCheck:
    """Watches one training step. A compiled module is not watched, as that would compile it twice."""

    def __init__(self, module: LightningModule, targets_are_smoothed: bool) -> None:
        self._module = module
        self._targets_are_smoothed = targets_are_smoothed
        self._watching = ExitStack()
        self._dropouts: dict[Any, str] = {}  # by their nodes in the graph of gradients
        self._searched: set[Any] = set()
        self._warned = not module.trainer.is_global_zero
        for name, layer in module.named_modules() if targets_are_smoothed else ():
            if isinstance(layer, nn.CrossEntropyLoss):
                _refuse_second_smoothing(f"the loss {name!r}", layer.label_smoothing)
            elif type(layer).__module__.startswith("timm.loss"):
                _refuse_second_smoothing(f"the loss {name!r}", getattr(layer, "smoothing", 0))

    def start(self) -> None:
        if is_compiled(self._module):
            return
        if self._targets_are_smoothed:
            self._watching.enter_context(_LossWatch())
        for name, layer in self._module.named_modules():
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
