"""A sparse mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_reg.core.arguments import Fraction, NonNegative, PositiveCount, checked
from lightning_reg.core.errors import ArgumentError, InputError


def feed_forward(width: int, hidden: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width), nn.Dropout(dropout))


class MixtureOfExperts(nn.Module):
    """A feed-forward layer in which a gate sends each token to `top_k` of the experts. Only those compute it.

    Add `balance_loss(model)` to the training loss, or the gate may settle on a few experts. Our modules do.

    Args:
        width: The size of the last dimension of the input and the output.
        hidden: Each expert's inner size; by default four times `width`.
        balance: The weight of the balance loss.
    """

    @checked
    def __init__(
        self,
        width: PositiveCount,
        hidden: PositiveCount | None = None,
        num_experts: PositiveCount = 8,
        top_k: PositiveCount = 2,
        dropout: Fraction = 0.0,
        balance: NonNegative = 0.01,
    ) -> None:
        super().__init__()
        if top_k > num_experts:
            raise ArgumentError("top_k", f"is {top_k}, but there are only {num_experts} experts.")
        self.top_k, self.balance = top_k, balance
        self.gate = nn.Linear(width, num_experts, bias=False)
        self.experts = nn.ModuleList(feed_forward(width, hidden or 4 * width, dropout) for _ in range(num_experts))
        self.imbalance: Tensor | None = None

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` marks the real tokens. Padding is sent to no expert, and comes out as zeros."""
        if keep is not None:
            outputs = self.forward(x[keep])
            return outputs.new_zeros(x.shape).index_put((keep,), outputs)
        tokens = x.reshape(-1, x.shape[-1])
        probabilities = self.gate(tokens).float().softmax(dim=-1)
        weights, chosen = probabilities.topk(self.top_k, dim=-1)
        if self.top_k > 1:  # a single weight would become 1, and the gate would get no gradient
            weights = weights / weights.sum(dim=-1, keepdim=True)
        counts = F.one_hot(chosen.flatten(), len(self.experts)).sum(dim=0)  # a bincount has no fixed length to export
        if not torch.compiler.is_exporting():
            # 1 when the load is even, and the number of experts when one takes all (Fedus et al., 2022).
            self.imbalance = len(self.experts) * (counts / chosen.numel() * probabilities.mean(dim=0)).sum()

        by_expert = chosen.flatten().argsort(stable=True)
        rows = by_expert // self.top_k
        # An idle expert runs on no rows, so that DDP finds every parameter used.
        pieces = tokens.index_select(0, rows).split(counts.tolist())
        outputs = torch.cat([expert(piece) for expert, piece in zip(self.experts, pieces, strict=True)])
        outputs = outputs * weights.flatten()[by_expert, None].to(outputs.dtype)
        return outputs.new_zeros(tokens.shape).index_add(0, rows, outputs).view(x.shape)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"imbalance": None}  # part of a graph, which cannot be copied


def expert_layers(*modules: nn.Module) -> list[MixtureOfExperts]:
    return [layer for module in modules for layer in module.modules() if isinstance(layer, MixtureOfExperts)]


def balance_loss(*modules: nn.Module) -> Tensor:
    """Return the weighted balance loss of the latest forward pass, summed over the expert layers."""
    losses = [layer.balance * layer.imbalance for layer in expert_layers(*modules) if layer.imbalance is not None]
    if not losses:
        raise InputError("balance_loss needs a model with a MixtureOfExperts layer that has been run.")
    return torch.stack(losses).sum()
