"""Choosing strengths on validation data."""

import statistics
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import InputError
from lightning_reg.core.metric_names import Mode, is_of_another_split
from lightning_reg.studies.criterion import Criterion
from lightning_reg.studies.grids import Grid, Over, grids_for, with_values
from lightning_reg.studies.search import Candidate, fold_trials, search_jointly
from lightning_reg.studies.study import RecipeLike, Study, StudyResult

_MOST_EXTENSIONS = 3
_REFINEMENTS = 2


def tune(
    recipe: RecipeLike,
    over: Over,
    folds: int | None = None,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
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
        folds: Cross-validate: on the training and validation splits together, or on your own training loader.
        metric: By default the validation loss, calibrated where the run will be.
        refine: False tries the grid's values and no others.
        trials: How many, for several keys.
    """
    if (folds is not None and folds < 2) or trials < 1:
        raise InputError(f"folds should be at least 2 and trials at least 1, got {folds} and {trials}.")
    if metric is not None and is_of_another_split(metric):
        raise InputError(f"metric: settings are chosen on validation data, and {metric!r} is of another split.")
    with Study("tune", recipe, out, jobs, module, data) as study:
        grids = grids_for(over, study.recipe, module)
        # The plain loss would count smoothing's caution against it, which calibration takes away.
        losses = ("val_loss_calibrated", "val_loss") if study.recipe.get("calibrate", True) else ("val_loss",)
        criterion = Criterion(metric, mode, losses)
        middle = with_values(study.recipe, {grid.key: grid.values[len(grid.values) // 2] for grid in grids})
        study.open([middle], criterion, shared=len(grids) > 1)
        if len(grids) == 1:
            candidates = _search_grid(study, grids[0], folds, criterion, refine)
        else:
            candidates = search_jointly(study, grids, folds, trials, criterion)
        study.require_results(map(_merged, candidates))
        best = _best(candidates, criterion)
        metric = criterion.name_in(best.folds[0])
        set_aside = study.write_recipe("best.yaml", with_values(study.recipe, best.values))

        chosen = ", ".join(f"{key}={value}" for key, value in best.values.items())
        score = statistics.fmean(map(criterion.value_in, best.folds))
        notes = [f"Best: {chosen}, with {metric} {score:.4g}. best.yaml has the recipe."]
        if set_aside:
            notes.append(f"You had edited best.yaml. That version is now {set_aside.name}.")
        rows = [_row(candidate, metric, criterion, candidate is best) for candidate in candidates]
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


def _best(candidates: list[Candidate], criterion: Criterion) -> Candidate:
    finished = (candidate for candidate in candidates if "failure" not in _merged(candidate))
    return min(finished, key=lambda candidate: statistics.fmean(map(criterion.as_loss, candidate.folds)))


def _merged(candidate: Candidate) -> dict[str, Any]:
    return {name: value for scores in candidate.folds for name, value in scores.items()}


def _search_grid(study: Study, grid: Grid, folds: int | None, criterion: Criterion, refine: bool) -> list[Candidate]:
    candidates: list[Candidate] = []

    def best_after(values: list[Any]) -> Any:
        results = iter(study.run([t for value in values for t in fold_trials(study, {grid.key: value}, folds)]))
        candidates.extend(Candidate({grid.key: value}, [next(results) for _ in range(folds or 1)]) for value in values)
        grid.values = [candidate.values[grid.key] for candidate in candidates]
        study.require_results(map(_merged, candidates))
        return _best(candidates, criterion).values[grid.key]

    best = best_after(list(grid.values))
    for _ in range(_MOST_EXTENSIONS if refine and not grid.is_users else 0):
        if (further := grid.beyond(best)) is not None:
            best = best_after([further])
    for _ in range(_REFINEMENTS if refine else 0):
        best = best_after(grid.around(best))
    return (
        candidates if grid.scale == "choice" else sorted(candidates, key=lambda candidate: candidate.values[grid.key])
    )


def _row(candidate: Candidate, metric: str, criterion: Criterion, is_best: bool) -> dict[str, Any]:
    if failure := _merged(candidate).get("failure"):
        return candidate.values | {metric: None, "note": failure[:60]}
    scores = list(map(criterion.value_in, candidate.folds))
    spread = {"standard error": statistics.stdev(scores) / len(scores) ** 0.5} if len(scores) > 1 else {}
    figures = {metric: statistics.fmean(scores)} | spread
    if metric == "val_loss_calibrated" and "val_loss" in candidate.folds[0]:  # the plain one is what logs show
        figures["val_loss"] = statistics.fmean(own["val_loss"] for own in candidate.folds)
    return candidate.values | figures | {"note": "best" if is_best else ""}
