"""Choosing strengths on validation data."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import InputError
from lightning_reg.core.files import write_text
from lightning_reg.diagnostics.advice import higher_is_better
from lightning_reg.studies.grids import Grid, Over, grids_for, with_values
from lightning_reg.studies.search import Candidate, fold_trials, search_jointly
from lightning_reg.studies.study import RecipeLike, Study, StudyResult
from lightning_reg.studies.trial import check_metric

_MOST_EXTENSIONS = 3
_REFINEMENTS = 2


def tune(
    recipe: RecipeLike,
    over: Over,
    folds: int | None = None,
    *,
    metric: str | None = None,
    refine: bool = True,
    trials: int = 30,
    out: str | Path | None = None,
    jobs: int | None = None,
    module: Any = None,
    data: Any = None,
) -> StudyResult:
    """Find the best values of some settings, and write them to `best.yaml`. The test split is never read.

    One key is searched on a grid, which is extended past a best value at its edge and then refined. Several are
    searched by Optuna, which prunes poor trials. The arguments not listed are those of `ablate`.

    Args:
        over: A key, `KEY=a,b,c`, a list of those, or a mapping from keys to their values.
        folds: Cross-validate on the training and validation data together.
        metric: By default the validation loss, calibrated where the run will be.
        refine: False tries the grid's values and no others.
        trials: How many, for several keys.
    """
    if (folds is not None and folds < 2) or trials < 1:
        raise InputError(f"folds should be at least 2 and trials at least 1, got {folds} and {trials}.")
    if metric is not None and not metric.startswith("val_"):
        raise InputError(f"metric: settings are chosen on validation data, so it starts with val_; got {metric!r}.")
    with Study("tune", recipe, out, jobs, module, data) as study:
        grids = grids_for(over, study.recipe)
        study.open([with_values(study.recipe, {grid.key: grid.values[len(grid.values) // 2] for grid in grids})])
        judge = _Judge(metric, study.recipe.get("calibrate", True))
        if len(grids) == 1:
            candidates = _search_grid(study, grids[0], folds, judge, refine)
        else:
            candidates = search_jointly(study, grids, folds, trials, judge.metric_in, metric)
        study.require_results(map(_merged, candidates))
        best = judge.best(candidates)
        metric = judge.metric_in(best.folds[0])
        write_text(study.folder / "best.yaml", with_values(study.recipe, best.values).as_yaml())

        chosen = ", ".join(f"{key}={value}" for key, value in best.values.items())
        notes = [f"Best: {chosen}, with {metric} {judge.score(best):.4g}. best.yaml has the recipe."]
        rows = [_row(candidate, metric, candidate is best) for candidate in candidates]
        is_tie = len(rows) > 1 and len({row[metric] for row in rows}) == 1
        if is_tie:
            notes.append("All the values scored the same, so these runs cannot tell them apart.")
        for grid in grids:
            if not is_tie and grid.is_edge(best.values[grid.key]) and (len(grids) == 1 or grid.is_users):
                notes.append(f"The best {grid.key} is at the edge of the values tried. Try values beyond it.")
        runs = [c.values | {"fold": fold} | scores for c in candidates for fold, scores in enumerate(c.folds)]
        from lightning_reg.studies.figures import tuning

        return study.finish(
            "how much to use", runs, StudyResult(study.folder, rows, notes, best.values), tuning(rows, grids, metric)
        )


class _Judge:
    def __init__(self, metric: str | None, calibrated: bool) -> None:
        self._metric, self._calibrated = metric, calibrated

    def metric_in(self, scores: Mapping[str, Any]) -> str:
        # The plain loss would count smoothing's caution against it, which calibration takes away.
        default = "val_loss_calibrated" if self._calibrated and "val_loss_calibrated" in scores else "val_loss"
        check_metric(self._metric or default, scores)
        return self._metric or default

    def score(self, candidate: Candidate) -> float:
        return statistics.fmean(scores[self.metric_in(scores)] for scores in candidate.folds)

    def best(self, candidates: list[Candidate]) -> Candidate:
        finished = [candidate for candidate in candidates if "failure" not in _merged(candidate)]
        return (max if higher_is_better(self.metric_in(finished[0].folds[0])) else min)(finished, key=self.score)


def _merged(candidate: Candidate) -> dict[str, Any]:
    return {name: value for scores in candidate.folds for name, value in scores.items()}


def _search_grid(study: Study, grid: Grid, folds: int | None, judge: _Judge, refine: bool) -> list[Candidate]:
    candidates: list[Candidate] = []

    def best_after(values: list[Any]) -> Any:
        results = iter(study.run([t for value in values for t in fold_trials(study, {grid.key: value}, folds)]))
        candidates.extend(Candidate({grid.key: value}, [next(results) for _ in range(folds or 1)]) for value in values)
        grid.values = [candidate.values[grid.key] for candidate in candidates]
        study.require_results(map(_merged, candidates))
        return judge.best(candidates).values[grid.key]

    best = best_after(list(grid.values))
    for _ in range(_MOST_EXTENSIONS if refine and not grid.is_users else 0):
        if (further := grid.beyond(best)) is not None:
            best = best_after([further])
    for _ in range(_REFINEMENTS if refine else 0):
        best = best_after(grid.around(best))
    return (
        candidates if grid.scale == "choice" else sorted(candidates, key=lambda candidate: candidate.values[grid.key])
    )


def _row(candidate: Candidate, metric: str, is_best: bool) -> dict[str, Any]:
    if failure := _merged(candidate).get("failure"):
        return candidate.values | {metric: None, "note": failure[:60]}
    scores = [fold[metric] for fold in candidate.folds]
    spread = {"standard error": statistics.stdev(scores) / len(scores) ** 0.5} if len(scores) > 1 else {}
    return candidate.values | {metric: statistics.fmean(scores)} | spread | {"note": "best" if is_best else ""}
