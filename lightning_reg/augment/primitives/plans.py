"""The per-sample parameters that policies draw on the host and primitives apply."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
# Pillow's smoothing kernel is ones with a 5 in the middle, over 13: this much of a 3×3 mean, plus the pixel.
SMOOTHING = 9 / 13


class Windows(NamedTuple):
    """One window of `size` in each padded image."""

    corners: Array  # N×2 (top, left) in the padded image
    size: tuple[int, int]
    rows: Array  # the image's row that each padded row shows, or -1 for the fill
    columns: Array
    margin: int  # the padded column at which the image itself starts
    fill: tuple[int, ...]


class Step(NamedTuple):
    """One edit of some images of a batch. Each of `rows` has its own entry in `parameters`.

    | Edit                                        | Parameter                                            |
    | nearest, bilinear                           | 2×3 matrix from output (x, y) to input (x, y)        |
    | slide                                       | the same, for a nearest warp that keeps lines whole  |
    | brightness, contrast, saturation, sharpness | factor                                               |
    | hue                                         | shift in turns                                       |
    | posterize                                   | uint8 mask of the bits that stay                     |
    | solarize                                    | lowest uint8 level that is inverted                  |
    | autocontrast, equalize                      | unused                                               |
    """

    edit: str
    rows: Array
    parameters: Array
    fill: tuple[int, ...] = ()  # of a warp, for each channel


class Mixing(NamedTuple):
    """Sample i is blended with sample (i + shift) mod N, and then receives a box of it.

    For a batch on a device, the arrays may be tensors that are there already.
    """

    shift: int
    weights: Any  # the partner's share in the blend, or None
    boxes: Any = None  # N×D×2: start and stop on each spatial axis


class Scaling(NamedTuple):
    """`level × gain + offset`, with one gain and one offset for each channel."""

    gain: Array
    offset: Array


class Noise(NamedTuple):
    """A stream of values, each picked from `table` with equal chance."""

    seed: int
    table: Array  # 65,536 entries
