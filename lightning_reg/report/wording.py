"""A run's summary in sentences, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from lightning_reg.modules.by_task import MODULES


def headline(summary: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """Return the split that the figures are from, and the figures by their names."""
    split = "test" if "test_loss" in summary else "val"
    figures = {}
    for name, label in MODULES[summary["task"]].task_class.headline.items():
        if (value := summary.get(f"{split}_{name}")) is not None:
            figures[label] = f"{value:.2%}" if name == "acc" else f"{value:.4g}"
    return "Test" if split == "test" else "Validation", figures


def easing(summary: Mapping[str, Any]) -> str:
    shares = ", ".join(f"{name} {100 * share:.2g}%" for name, share in summary["eased"].items())
    return f"The run was short, so these had part of their strength: {shares}. short_runs=null gives them all of it."


def _placement(summary: Mapping[str, Any]) -> str:
    device, processes, batch = summary["device"], summary["processes"], summary["batch_size"]
    if processes == 1:
        return f"It trained on {device}, with {batch} samples in a step."
    return f"It trained in {processes} processes, the first on {device}, with {batch} samples in a step in all."


def sentences(summary: Mapping[str, Any]) -> list[str]:
    weights = "Live" if summary["weights"] == "live" else summary["weights"]
    why = f"the best by {summary['chosen_by']}" if summary["chosen_by"] else "the last, as no early stopping chose"
    lines = [
        f"{weights} weights from epoch {summary['best_epoch']} were chosen, {why} "
        f"(epochs 0 to {summary['epochs'] - 1} took {summary['fit_seconds']:.0f} s).",
        _placement(summary),
    ]
    if summary["stopped_early"]:
        more = (
            " To go on, resume it with more regularize.early_stopping.patience." if summary["out_of_patience"] else ""
        )
        lines.append(f"Early stopping ended the run.{more}")
    if summary["diverged"]:
        lines.append("The loss then stopped being finite, which ended the run. Lower optimizer.lr.")
    if "eased" in summary:
        lines.append(easing(summary))
    if "task_reason" in summary:
        lines.append(f"The task is {summary['task']}: {summary['task_reason']}.")
    if classes := summary.get("classes"):
        lines.append(f"There are {len(classes)} classes: {', '.join(classes[:5])}{', …' if classes[5:] else '.'}")
    lines += summary.get("data_notes", [])
    if "test_ece_uncalibrated" in summary:
        lines.append(
            f"A temperature of {summary['temperature']:.2f} took the calibration error from "
            f"{summary['test_ece_uncalibrated']:.3f} to {summary['test_ece']:.3f}."
        )
    return [*lines, summary["advice"]] if "advice" in summary else lines
