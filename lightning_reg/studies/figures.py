"""The picture of each kind of study."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from lightning_reg.diagnostics.pictures import BLUE, GREY, ORANGE, panels
from lightning_reg.report.figures import Rows
from lightning_reg.studies.grids import Grid


def effects(rows: Sequence[dict[str, Any]], metric: str) -> Figure:
    shown = [row for row in rows if math.isfinite(row.get("low", math.inf))][::-1]
    figure, (axis,) = panels(1, height=1.2 + 0.35 * len(shown), columns=1)
    figure.subplots_adjust(left=0.2)
    axis.axvline(0, color="black", linewidth=1)
    for place, row in enumerate(shown):
        colour = {"helps": BLUE, "hurts": ORANGE}.get(row["verdict"], GREY)
        axis.errorbar(row["effect"], place, xerr=row["high"] - row["effect"], marker="o", capsize=3, color=colour)
    axis.set_yticks(range(len(shown)), [row["effect of"] for row in shown], parse_math=False)
    axis.set_xlabel(f"change in {metric} (grey: within noise)", parse_math=False)
    return figure


def _places(axis: Any, grid: Grid, rows: Rows) -> list[Any]:
    axis.set_xlabel(grid.key, parse_math=False)
    values = [row[grid.key] for row in rows]
    if grid.scale in ("log", "linear"):
        axis.set_xscale(grid.scale)
        return values
    labels = list(dict.fromkeys(map(str, values if grid.scale == "choice" else sorted(values))))
    step = len(labels) // 8 + 1
    axis.set_xticks(range(0, len(labels), step), labels[::step], parse_math=False)
    return [labels.index(str(value)) for value in values]


def tuning(rows: Sequence[dict[str, Any]], grids: Sequence[Grid], metric: str) -> Figure:
    rows = [row for row in rows if row[metric] is not None]
    figure, axes = panels(len(grids), columns=min(2, len(grids)))
    for axis, grid in zip(axes, grids, strict=True):
        places, scores = _places(axis, grid, rows), [row[metric] for row in rows]
        errors = [row.get("standard error", 0) for row in rows]
        axis.errorbar(places, scores, errors, marker="o", color=BLUE, linestyle="-" if len(grids) == 1 else "")
        best = [row["note"] for row in rows].index("best")
        axis.plot(places[best], scores[best], marker="o", markersize=10, color=ORANGE, zorder=3)
        axis.set_ylabel(metric, parse_math=False)
    return figure


def decomposition(rows: Rows, grid: Grid, bias: str) -> Figure:
    figure, (axis,) = panels(1, height=3.8, columns=1)
    places = _places(axis, grid, rows)
    for name, colour in (("error", "black"), (bias, BLUE), ("variance", ORANGE), ("noise", GREY)):
        if rows and name in rows[0]:
            axis.plot(places, [row[name] for row in rows], marker="o", color=colour, label=name)
    axis.set_ylabel("squared error")
    axis.legend(frameon=False)
    return figure
