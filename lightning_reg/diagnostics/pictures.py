"""Pictures of a model's answers. Figures are made without pyplot, which would keep global state and want a screen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lightning_reg.diagnostics.calibration import reliability

BLUE, ORANGE, GREY = "#2166ac", "#d95f02", "#999999"
MOST_CLASSES_SHOWN = 20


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


def reliability_diagram(logits: Tensor, labels: Tensor, temperature: float | None) -> Figure:
    figure, (axis, histogram) = panels(2)
    axis.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    versions = [("as trained", ORANGE, 1.0)] + ([("calibrated", BLUE, temperature)] if temperature else [])
    for label, colour, divisor in versions:
        confidence, accuracy, counts = reliability(logits, labels, temperature=divisor)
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
