"""Small convolutional nets that learn quickly from small images."""

import math
from typing import Annotated

import torch
from annotated_types import MinLen
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_reg.core.arguments import Fraction, PositiveCount, checked


def _cosine_basis(size: int) -> Tensor:
    place = torch.arange(size)
    return F.normalize(torch.cos(math.pi * (place + 0.5) * place[:, None] / size), dim=1)


class Whitening(nn.Module):
    """Decorrelates 2×2 patches, which speeds up all that follows.

    The principal components of natural patches are close to cosines over space and colour. So the filters are
    fixed, and only their scales come from the data. Components with a variance below `floor` are not scaled up.
    """

    def __init__(self, channels: int, floor: float) -> None:
        super().__init__()
        filters = torch.kron(_cosine_basis(channels), torch.kron(_cosine_basis(2), _cosine_basis(2)))
        self.register_buffer("filters", filters.view(-1, channels, 2, 2))
        self.scale = nn.BatchNorm2d(len(filters), affine=False, eps=floor)

    def forward(self, x: Tensor) -> Tensor:
        patches = F.conv2d(x, self.get_buffer("filters"))
        if not patches.is_cpu or not self.training or patches.is_contiguous():
            return self.scale(patches)
        # With so few channels last, a CPU takes four times as long over the statistics as these two copies do.
        return self.scale(patches.contiguous()).contiguous(memory_format=torch.channels_last)


class Halve(nn.Module):
    """Max pooling that leaves a map of a few pixels alone, so that tiny images keep some shape."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2) if min(x.shape[2:]) > 3 else x


def _convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:inputs])  # starts near the identity, as a residual net does
    return nn.Sequential(convolution, Halve() if pool else nn.Identity(), nn.BatchNorm2d(outputs), nn.ReLU(True))


class SmallNet(nn.Module):
    """Two convolutions at each of several scales, for images of 8 to about 64 pixels.

    Args:
        widths: The channels at each scale. Each scale halves the image.
        dropout: Ahead of the classifier.
        mirror: In evaluation, average over each image and its mirror image, at twice the cost.
    """

    _whitening_floor = 5e-3

    @checked
    def __init__(
        self,
        num_outputs: PositiveCount,
        in_chans: PositiveCount = 3,
        widths: Annotated[tuple[PositiveCount, ...], MinLen(1)] = (32, 96, 160),
        dropout: Fraction = 0.0,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.mirror = mirror
        stem = Whitening(in_chans, self._whitening_floor)
        layers: list[nn.Module] = [stem]
        inputs = stem.scale.num_features
        for scale, width in enumerate(widths):
            if scale:
                layers.append(Halve())
            layers += [_convolution(inputs, width, pool=not scale), self._refinement(width)]
            inputs = width
        self.features = nn.Sequential(*layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(inputs, num_outputs)

    def _refinement(self, width: int) -> nn.Module:
        return _convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x).amax(dim=(2, 3))
        if self.mirror and not self.training:
            features = (features + self.features(x.flip(3)).amax(dim=(2, 3))) / 2
        return self.head(self.dropout(features / 4))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_convolution(width, width), _convolution(width, width))
        self.drop_path = nn.Identity()  # for StochasticDepth

    def forward(self, x: Tensor) -> Tensor:
        return x + self.drop_path(self.branch(x))


class SmallResNet(SmallNet):
    """`SmallNet` with a residual pair of convolutions at each scale, which pays on longer runs."""

    _whitening_floor = 5e-2  # the weakest components are mostly noise, which a long run would learn

    def _refinement(self, width: int) -> nn.Module:
        return _Residual(width)
