"""A small net for classifying text from scratch."""

import zlib
from typing import Annotated

import torch
from annotated_types import MinLen
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_reg.core.arguments import Count, Fraction, PositiveCount, checked

_PIECES_A_TOKEN = 16
_POSITIONS = 12  # the first tokens of a text often say what kind it is


def _pieces(token: str, buckets: int) -> list[int]:
    """Hash a token's shape and its runs of 3 and 4 characters, so that related spellings share what they learn."""
    shape = ["<capitals>"] * token.isupper() + ["<title>"] * token.istitle() + ["<number>"] * token[-1:].isdigit()
    token = token.lower()
    runs = [
        *shape,
        f"<{token}>",
        *(token[at : at + n] for at in range(len(token)) for n in (3, 4) if at + n <= len(token)),
    ]
    hashes = [1 + zlib.crc32(run.encode()) % (buckets - 1) for run in runs[:_PIECES_A_TOKEN]]
    return hashes + [0] * (_PIECES_A_TOKEN - len(hashes))


class TextNet(nn.Module):
    """Token and spelling embeddings, convolutions over a few tokens, and pooling over the text (after Kim, 2014).

    The output does not depend on the amount of padding.

    Args:
        tokens: The text of each token id. `TextDataModule.model_args` has them.
        windows: The number of tokens that each convolution sees.
        dropout: On the embeddings at half this rate, and ahead of the classifier.
    """

    @checked
    def __init__(
        self,
        num_outputs: PositiveCount,
        tokens: list[str],
        pad_id: Count = 0,
        width: PositiveCount = 128,
        filters: PositiveCount = 192,
        windows: Annotated[tuple[PositiveCount, ...], MinLen(1)] = (1, 2, 3),
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        self.pad_id, self.windows = pad_id, windows
        buckets = min(16_384, 2 * len(tokens))
        pieces = torch.tensor([_pieces(token, buckets) for token in tokens])
        own = buckets + torch.arange(len(tokens))[:, None]
        self.register_buffer("pieces", torch.cat([own, pieces], dim=1), persistent=False)
        self.embedding = nn.Embedding(buckets + len(tokens), width)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.positions = nn.Parameter(torch.zeros(_POSITIONS, width))
        self.embedding_dropout = nn.Dropout(dropout / 2)
        self.convolutions = nn.ModuleList(nn.Linear(window * width, filters) for window in windows)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(len(windows) * filters, num_outputs)

    def forward(self, ids: Tensor) -> Tensor:
        real = (ids != self.pad_id)[..., None]
        pieces = self.get_buffer("pieces")[ids.flatten()]
        used = ((pieces > 0) & real.view(-1, 1)).to(self.embedding.weight.dtype)
        shares = used * used.sum(dim=1, keepdim=True).clamp(min=1).rsqrt()
        x = F.embedding_bag(pieces, self.embedding.weight, mode="sum", per_sample_weights=shares)
        x = self.embedding_dropout(x.view(*ids.shape, -1))
        x = x + 2 * self.positions[torch.arange(x.shape[1], device=x.device).clamp(max=_POSITIONS - 1)]
        before = [F.pad(x, (0, 0, shift, 0))[:, : x.shape[1]] for shift in range(max(self.windows))]
        pooled = [
            (F.relu(convolution(torch.cat(before[:window], dim=2))) * real).amax(dim=1)
            for window, convolution in zip(self.windows, self.convolutions, strict=True)
        ]
        return self.head(self.dropout(torch.cat(pooled, dim=1)))
