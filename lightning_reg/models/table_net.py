"""Nets for rows of a table."""

import math
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor, nn

from lightning_reg.core.arguments import FEW, Fraction, PositiveCount, checked


class Linear(nn.Linear):
    """With `WeightPenalty` this is ridge regression, the lasso, or their logistic forms.

    Args:
        degree: Above 1, a polynomial in each column, without products of columns.
    """

    gains_from_bf16 = False

    @checked
    def __init__(
        self, num_outputs: PositiveCount, num_features: PositiveCount, degree: Annotated[PositiveCount, FEW] = 1
    ) -> None:
        super().__init__(num_features * degree, num_outputs)
        self.degree, self.is_linear = degree, degree == 1
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        # Hermite polynomials are uncorrelated on standardised values, where plain powers train very slowly.
        terms = [torch.ones_like(input), input]
        for order in range(1, self.degree):
            terms.append((input * terms[-1] - math.sqrt(order) * terms[-2]) / math.sqrt(order + 1))
        return super().forward(torch.cat(terms[1:], dim=1))


class TableNet(nn.Module):
    """A multilayer perceptron that sees each number also as a row of ramps (Gorishniy et al., 2022).

    A ramp rises from 0 to 1 across one bin, which lets the net put a step anywhere, as a tree does. A peak
    at each edge lets it single out one value, such as a common price.

    Args:
        bin_edges: For each of the first columns, its rising edges. `TabularDataModule.model_args` has them.
        dropout: After each hidden layer.
    """

    gains_from_bf16 = False

    @checked
    def __init__(
        self,
        num_outputs: PositiveCount,
        num_features: PositiveCount,
        bin_edges: list[list[float]] | None = None,
        widths: tuple[PositiveCount, ...] = (256, 256),
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        bins = [
            (column, *ends)
            for column, edges in enumerate(bin_edges or ())
            if len(edges) > 2
            for ends in pairwise(edges)
        ]
        columns, starts, ends = torch.tensor(bins).view(-1, 3).T
        for name, value in (("columns", columns.long()), ("starts", starts), ("slopes", 1 / (ends - starts))):
            self.register_buffer(name, value.contiguous(), persistent=False)
        sizes = [num_features + 2 * len(bins), *widths]
        hidden = (layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout)))
        self.layers = nn.Sequential(*hidden, nn.Linear(sizes[-1], num_outputs))

    def forward(self, x: Tensor) -> Tensor:
        columns, starts, slopes = map(self.get_buffer, ("columns", "starts", "slopes"))
        ramps = ((x.index_select(1, columns) - starts) * slopes).clamp(0, 1)
        peaks = ramps - ramps.roll(-1, dims=1) * (columns == columns.roll(-1))
        return self.layers(torch.cat([x, ramps - 0.5, peaks], dim=1))
