"""The figure that a study goes by."""

from lightning_reg.errors import InputError, suggest
from lightning_reg.studies.trial import Scores


def check_metric(metric: str, scores: Scores) -> None:
    if metric not in scores:
        known = (name for name in scores if name.startswith(("val_", "test_")) and not name.endswith("samples"))
        raise InputError(f"metric: the runs have no {metric!r}. {suggest(metric, known)}")
