"""A small net for spectrograms."""

from typing import Annotated

from torch import Tensor, nn

from lightning_reg.core.arguments import FEW, Fraction, PositiveCount, checked


class _Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        # In two dimensions with one row, because that has the faster kernels.
        convolution = nn.Conv2d(width, width, (1, 3), padding=(0, dilation), dilation=(1, dilation), bias=False)
        self.branch = nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(True))
        self.drop_path = nn.Identity()  # for StochasticDepth

    def forward(self, x: Tensor) -> Tensor:
        return x + self.drop_path(self.branch(x))


class AudioNet(nn.Module):
    """Convolutions over frequency and time, then over time alone, on `N×1×F×T` of any length."""

    @checked
    def __init__(
        self,
        num_outputs: PositiveCount,
        n_mels: PositiveCount = 40,
        width: PositiveCount = 128,
        depth: Annotated[PositiveCount, FEW] = 4,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        bands = n_mels
        for inputs, outputs, stride in ((1, 16, (2, 2)), (16, 32, (2, 1))):
            layers += [
                nn.Conv2d(inputs, outputs, 5, stride, padding=2, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(True),
            ]
            bands = (bands + 1) // 2
        layers += [
            nn.Conv2d(32, width, (bands, 3), (1, 2), padding=(0, 1), bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
        ]
        self.features = nn.Sequential(*layers, *(_Block(width, 2 ** (block % 3)) for block in range(depth)))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.features(x).amax(dim=(2, 3)) / 4))
