"""Making a module's dropout act for the length of a training batch."""

from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_reg.nn.dropout import DropoutSite
from lightning_reg.nn.modes import is_learning


class DropoutSwitch:
    """Makes dropout act during a batch, but not in a teacher's pass under `no_grad`.

    Telling those apart takes a hook, which a layer loses once it has run in a batch with gradients only.
    """

    def __init__(self, sites: list[DropoutSite], watches: bool) -> None:
        self._own_rates = {site: site.rate for site in sites}
        self._layers = {layer for site in sites for layer in site.layers}
        self._woken: set[nn.Module] = set()
        self._rate: float | None = None  # during a batch
        self._hooks: dict[nn.Module, RemovableHandle] = {}
        self._passes: dict[nn.Module, set[bool]] = {}
        self._has_acted = not watches
        self._by_layer: dict[nn.Module, list[DropoutSite]] = {layer: [] for layer in self._layers}
        for site in sites:
            for layer in site.layers:
                self._by_layer[layer].append(site)
        if watches:
            self._hooks = {layer: layer.register_forward_pre_hook(self._before_layer) for layer in self._layers}
            # The LightningModule is not called, and neither is a net that is used through another method.
            self._has_acted = any(site.holder is not site.layers[0] or site.attribute != "p" for site in sites)

    def set(self, rate: float) -> None:
        for site in self._own_rates:
            site.set(rate)

    def turn_on(self, rate: float) -> None:
        self._rate = rate
        self.set(rate)
        self._woken |= {layer for layer in self._layers if not layer.training}
        for layer in self._woken:
            vars(layer)["training"] = True  # this layer alone, and no BatchNorm inside it

    def _before_layer(self, layer: nn.Module, inputs: Any) -> None:
        if self._rate is None:
            return
        learns = is_learning()
        self._passes.setdefault(layer, set()).add(learns)
        for site in self._by_layer[layer]:
            site.set(self._rate if learns else self._own_rates[site])
        if layer in self._woken:
            vars(layer)["training"] = learns
        self._has_acted |= learns and layer.training

    def was_idle(self) -> bool:
        return not self._has_acted

    def end_batch(self) -> None:
        self._rate = None
        while self._woken:
            vars(self._woken.pop())["training"] = False
        for layer, passes in self._passes.items():
            if passes == {True} and layer in self._hooks:
                self._hooks.pop(layer).remove()
        self._passes = {layer: passes for layer, passes in self._passes.items() if layer in self._hooks}

    def remove(self) -> None:
        self.end_batch()
        for hook in self._hooks.values():
            hook.remove()
        for site, rate in self._own_rates.items():
            site.set(rate)
