"""The pictures of a run. Figures are made without pyplot, which would keep global state and want a screen."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from lightning_reg.diagnostics.calibration import reliability

Rows = Sequence[Mapping[str, float]]

BLUE, ORANGE, GREY = "#2166ac", "#d95f02", "#999999"
MOST_CLASSES_SHOWN = 20
_SERIES = (
    ("train", "training batches", GREY),
    ("clean_train", "clean training data", ORANGE),
    ("val", "validation", BLUE),
)


def panels(count: int, height: float = 3.2, columns: int = 2, width: float = 9) -> tuple[Figure, list[Any]]:
    lines = -(-count // columns)
    figure = Figure(figsize=(width, height * lines))
    # Fixed margins, in inches: a layout engine would draw every figure twice.
    figure.subplots_adjust(
        0.8 / width, 0.55 / (height * lines), 1 - 0.15 / width, 1 - 0.35 / (height * lines), 0.3, 0.6
    )
    axes = [figure.add_subplot(lines, columns, place + 1) for place in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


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


def curves(rows: Rows, chosen_epoch: int) -> Figure:
    titles = {"loss": "Loss", "acc": "Accuracy", "rmse": "Root mean squared error"}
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


def reliability_diagram(logits: Tensor, labels: Tensor, temperature: float | None) -> Figure:
    figure, (axis, histogram) = panels(2)
    axis.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    versions = [("as trained", ORANGE, logits)] + ([("calibrated", BLUE, logits / temperature)] if temperature else [])
    for label, colour, scaled in versions:
        confidence, accuracy, counts = reliability(scaled, labels)
        axis.plot(confidence, accuracy, marker="o", label=label, color=colour)
        histogram.plot(confidence, counts, marker="o", color=colour)
    axis.set(xlabel="confidence", ylabel="accuracy", title="Reliability")
    histogram.set(xlabel="confidence", ylabel="samples", title="Samples at each point", xlim=(0, 1.02))
    axis.legend(frameon=False, fontsize=9)
    return figure


def confusion_matrix(predicted: Tensor, labels: Tensor, classes: Sequence[str]) -> Figure:
    """Of many classes, show those that are most often confused."""
    wrong = (predicted != labels).numpy()
    trouble = np.bincount(np.concatenate([labels.numpy()[wrong], predicted.numpy()[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:MOST_CLASSES_SHOWN])
    counts = np.array([np.bincount(predicted[labels == row], minlength=len(classes))[shown] for row in shown])
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name in (classes[row] for row in shown)]
    margin, side = 0.8 + 0.08 * max(map(len, names)), 1.5 + 0.3 * len(shown)
    figure = Figure(figsize=(margin + side + 0.1,) * 2)
    corner, extent = margin / (margin + side + 0.1), side / (margin + side + 0.1)
    axis = figure.add_axes((corner, corner, extent, extent))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    axis.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axis.text(column, row, counts[row, column], ha="center", va="center", fontsize=8, color=colour)
    axis.set_xticks(range(len(shown)), names, rotation=90 * (max(map(len, names)) > 3), parse_math=False)
    axis.set_yticks(range(len(shown)), names, parse_math=False)
    axis.set(xlabel="predicted", ylabel="true")
    return figure


def predictions(outputs: Tensor, targets: Tensor) -> Figure:
    figure, (axis,) = panels(1, height=4, columns=1, width=5)
    axis.axline((float(targets.mean()),) * 2, slope=1, color=GREY, linewidth=1)
    axis.scatter(targets.flatten()[:2000], outputs.flatten()[:2000], s=8, color=BLUE, alpha=0.5, linewidths=0)
    axis.set(xlabel="true", ylabel="predicted")
    return figure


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
