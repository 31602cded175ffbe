"""The per-sample parameters that policies draw on the host and primitives apply."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
# Pillow's smoothing kernel is ones with a 5 in the middle, over 13: this much of a 3×3 mean, plus the pixel.
SMOOTHING = 9 / 13


class Windows(NamedTuple):
    """One window of `size` in each padded image."""

    corners: Array  # N×2 (top, left) in the padded image
    size: tuple[int, int]
    padding: tuple[int, int, int, int]  # top, bottom, left, right
    mode: PaddingMode
    fill: tuple[int, ...]


class Step(NamedTuple):
    """One edit of some images of a batch. Each of `rows` has its own entry in `parameters`.

    | edit         | parameter                                      | options             |
    | warp         | 2×3 matrix from output (x, y) to input (x, y)  | interpolation, fill |
    | recolor      | C×(C+1) affine matrix on a pixel's channels    |                     |
    | lookup       | uint8 table of 256 levels                      |                     |
    | contrast     | factor                                         |                     |
    | sharpness    | factor                                         |                     |
    | hue          | shift in turns                                 |                     |
    | autocontrast | unused                                         |                     |
    | equalize     | unused                                         |                     |
    """

    edit: str
    rows: list[int]
    parameters: Sequence[Any] | Array
    options: tuple[Any, ...] = ()


class Mixing(NamedTuple):
    """Sample i is blended with sample (i + shift) mod N, and then receives a box of it."""

    shift: int
    weights: Array | None  # the partner's share in the blend
    boxes: Array | None = None  # N×D×2: start and stop on each spatial axis


class Scaling(NamedTuple):
    """`level × gain + offset`, with one gain and one offset for each channel."""

    gain: Array
    offset: Array


class Noise(NamedTuple):
    """A stream of values, each picked from `table` with equal chance."""

    seed: int
    table: Array  # 65,536 entries
