"""A small Transformer for next-token prediction."""

from typing import Annotated

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_reg.core.arguments import FEW, Count, Fraction, NonNegative, PositiveCount, checked
from lightning_reg.core.errors import ArgumentError
from lightning_reg.nn.experts import MixtureOfExperts, feed_forward
from lightning_reg.nn.tying import tie_weights


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, mixer: nn.Module) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mixer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_dropout = nn.Dropout(dropout)  # holds the rate, where DropoutSchedule finds it
        self.attention_output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mixer = mixer
        self.drop_path1, self.drop_path2 = nn.Identity(), nn.Identity()  # for StochasticDepth

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        query, key, value = (
            self.query_key_value(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        rate = self.attention_dropout.p if self.attention_dropout.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
        x = x + self.drop_path1(self.attention_output(attended.transpose(1, 2).flatten(2)))
        return x + self.drop_path2(
            self.mixer(self.mixer_norm(x)) if real is None else self.mixer(self.mixer_norm(x), real)
        )


class Transformer(nn.Module):
    """A causal Transformer from `N×T` tokens, padded on the right, to `N×T×V` logits.

    Args:
        dropout: On the embeddings, on the attention weights, and on each branch before it is added.
        tied: Whether the output layer shares the input's embeddings.
        num_experts: Above 0, each feed-forward layer is a `MixtureOfExperts` with `top_k` and `balance`.
    """

    @checked
    def __init__(
        self,
        num_outputs: PositiveCount,
        max_length: PositiveCount = 128,
        pad_id: Count = 0,
        width: PositiveCount = 128,
        depth: Annotated[PositiveCount, FEW] = 3,
        heads: PositiveCount = 4,
        dropout: Fraction = 0.0,
        tied: bool = True,
        num_experts: Count = 0,
        top_k: Annotated[PositiveCount, FEW] = 2,
        balance: NonNegative = 0.01,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ArgumentError("heads", f"has to divide the width, {width}.")
        self.pad_id, self.num_experts = pad_id, num_experts
        self.tokens, self.positions = nn.Embedding(num_outputs, width), nn.Embedding(max_length, width)
        self.dropout = nn.Dropout(dropout)

        def mixer() -> nn.Module:
            if num_experts:
                return MixtureOfExperts(width, 4 * width, num_experts, top_k, dropout, balance)
            return feed_forward(width, 4 * width, dropout)

        self.blocks = nn.ModuleList(_Block(width, heads, dropout, mixer()) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_outputs, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)
        if tied:
            tie_weights(self.tokens, self.head)

    def no_weight_decay(self) -> set[str]:
        return {"positions.weight"}

    def forward(self, ids: Tensor) -> Tensor:
        x = self.dropout(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        real = ids != self.pad_id if self.num_experts else None
        for block in self.blocks:
            x = block(x, real)
        return self.head(self.norm(x))
