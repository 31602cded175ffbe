"""The pictures of the course of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_reg.diagnostics.pictures import BLUE, GREY, ORANGE, panels

Rows = Sequence[Mapping[str, float]]

_SERIES = (
    ("train", "training batches", GREY),
    ("clean_train", "clean training data", ORANGE),
    ("val", "validation", BLUE),
)


def _plot(axis: Any, rows: Rows, name: str, **style: Any) -> None:
    # Several rows in one epoch are spread over it.
    epochs = np.array([row["epoch"] for row in rows])
    first, end = (np.searchsorted(epochs, epochs, side) for side in ("left", "right"))
    places = epochs - (end - 1 - np.arange(len(rows))) / (end - first)
    points = [(place, row[name]) for place, row in zip(places, rows, strict=True) if name in row]
    if points:
        is_sparse = len(points) < min(8, len(rows) / 4)  # a line through these would invent a curve
        marker = "o" if is_sparse else "." if len(points) < 25 else None
        axis.plot(*zip(*points, strict=True), marker=marker, markersize=5, linestyle="" if is_sparse else "-", **style)
    axis.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axis.set_xlabel("epoch")


def curves(rows: Rows, titles: Mapping[str, str], chosen_epoch: int) -> Figure:
    shown = [name for name in titles if any(f"val_{name}" in row for row in rows)] or ["loss"]
    figure, axes = panels(len(shown))
    for axis, name in zip(axes, shown, strict=True):
        for prefix, label, colour in _SERIES:
            _plot(axis, rows, f"{prefix}_{name}", label=label, color=colour)
        axis.axvline(chosen_epoch, color="black", linestyle=":", label=f"chosen epoch, {chosen_epoch}")
        axis.set_title(titles[name])
    axes[0].legend(framealpha=1, edgecolor="white", fontsize=9)
    return figure


def strengths(rows: Rows) -> tuple[Figure | None, dict[str, float]]:
    """Return a picture of the strengths that change, and the values of those that do not."""
    names = dict.fromkeys(name for row in rows for name in row if name == "lr" or name.startswith("reg/"))
    values = {name: {row[name] for row in rows if name in row} for name in names}
    constant = {name.removeprefix("reg/"): min(seen) for name, seen in values.items() if len(seen) == 1}
    changing = [name for name, seen in values.items() if len(seen) > 1]
    if not changing:
        return None, constant
    figure, axes = panels(len(changing), height=2.2, columns=3)
    for axis, name in zip(axes, changing, strict=True):
        _plot(axis, rows, name, color=BLUE)
        axis.set_title("learning rate" if name == "lr" else name.removeprefix("reg/"), parse_math=False)
    return figure, constant


def picture_rows(rows: Sequence[np.ndarray]) -> Figure:
    """Lay batches of N×H×W×C pictures one above the other."""
    height, width = (max(row.shape[axis] for row in rows) for axis in (1, 2))
    gap = max(1, width // 16)
    canvas = np.full((len(rows), height + gap, len(rows[0]), width + gap, 3), 255, np.uint8)
    for line, row in zip(canvas, rows, strict=True):
        line[: row.shape[1], :, : row.shape[2]] = row.transpose(1, 0, 2, 3)
    sheet = canvas.reshape(len(rows) * (height + gap), -1, 3)
    figure = Figure(figsize=(9, 9 * sheet.shape[0] / sheet.shape[1]))
    axis = figure.add_axes((0, 0, 1, 1))
    axis.imshow(sheet, interpolation="nearest" if sheet.shape[1] < 900 else "antialiased")
    axis.set_axis_off()
    return figure
