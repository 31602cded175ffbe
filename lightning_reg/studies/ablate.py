"""What each regulariser adds."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_reg.diagnostics.advice import higher_is_better
from lightning_reg.errors import InputError
from lightning_reg.runs.recipe import Recipe
from lightning_reg.studies.metrics import check_metric
from lightning_reg.studies.study import RecipeLike, Study, StudyResult
from lightning_reg.studies.trial import Trial

_FULL, _NONE = "full", "none"


def paired_effect(with_it: Sequence[float], without: Sequence[float], resolution: float = 0.0) -> tuple[float, float]:
    """Return the mean difference and the half-width of its 95% interval, from Student's t.

    Accuracies move in steps of `resolution`, so a few seeds can agree exactly by chance. That is the least spread.
    """
    from scipy.stats import t

    differences = [a - b for a, b in zip(with_it, without, strict=True)]
    if len(differences) < 2:
        return statistics.fmean(differences), math.inf
    spread = max(statistics.stdev(differences), resolution)
    return statistics.fmean(differences), float(t.ppf(0.975, len(differences) - 1)) * spread / math.sqrt(
        len(differences)
    )


def ablate(
    recipe: RecipeLike,
    seeds: int = 3,
    *,
    alone: bool = False,
    metric: str | None = None,
    test: bool = False,
    out: str | Path | None = None,
    jobs: int | None = None,
    module: Any = None,
    data: Any = None,
) -> StudyResult:
    """Train the full recipe, no regulariser, and each one left out in turn, on the same seeds and splits.

    Args:
        recipe: A bundled name, a path, or the settings themselves.
        alone: Add each regulariser to none, instead of taking it from all.
        metric: By default accuracy, or else RMSE, or else the loss.
        test: Score the test split, for a final table. Choose nothing by it.
        out: A new folder, or that of a study to continue.
        jobs: Trials side by side; by default one for each GPU, or each core.
        module: Makes your own LightningModule, from the settings under `model`.
        data: Its DataModule, or its training and validation loaders.
    """
    if seeds < 2:
        raise InputError(f"seeds: an interval needs at least 2, got {seeds}.")
    with Study("ablate", recipe, out, jobs, module, data) as study:
        base = study.recipe
        names = [name for name, value in base.section("regularize").items() if value is not None and value is not False]
        if not names:
            raise InputError("regularize: the recipe has no regulariser to ablate.")
        kept = {_FULL: names, _NONE: []}
        kept |= (
            {f"only {name}": [name] for name in names}
            if alone
            else {f"without {n}": [k for k in names if k != n] for n in names}
        )
        study.open([base])
        first_seed = base.get("seed", 0)
        runs = [(variant, first_seed + offset) for offset in range(seeds) for variant in kept]
        trials = [Trial(f"{v}, seed {s}", _keeping(base, kept[v]).merged({"seed": s}), test) for v, s in runs]
        results = dict(zip(runs, study.run(trials), strict=True))
        study.require_results(results.values())

        sample = next(scores for scores in results.values() if "failure" not in scores)
        split = "test" if test else "val"
        metric = metric or next((f"{split}_{n}" for n in ("acc", "rmse") if f"{split}_{n}" in sample), f"{split}_loss")
        check_metric(metric, sample)
        values = {v: {s: r[metric] for (own, s), r in results.items() if own == v and metric in r} for v in kept}
        resolution = 1 / sample.get(f"{split}_samples", math.inf) if metric.endswith("acc") else 0.0
        rows = [_row(variant, values, metric, alone, resolution) for variant in kept]
        change = "adding it to no regulariser" if alone else "adding it to the others"
        note = f"Each effect is the change in {metric} from {change}, with its 95% interval over {seeds} paired seeds."
        table = [{"variant": variant, "seed": seed, **scores} for (variant, seed), scores in results.items()]
        from lightning_reg.studies.figures import effects

        return study.finish("what helps", table, StudyResult(study.folder, rows, [note]), effects(rows, metric))


def _keeping(recipe: Recipe, names: list[str]) -> Recipe:
    return Recipe(
        recipe.name,
        recipe.settings | {"regularize": {n: recipe.settings["regularize"][n] for n in names}},
        recipe.origins,
    )


def _row(
    variant: str, values: dict[str, dict[int, float]], metric: str, alone: bool, resolution: float
) -> dict[str, Any]:
    own = values[variant]
    row: dict[str, Any] = {"variant": variant, metric: statistics.fmean(own.values()) if own else None}
    if variant == _NONE:
        return row
    with_it, without = (own, values[_NONE]) if alone or variant == _FULL else (values[_FULL], own)
    row["effect of"] = "all" if variant == _FULL else variant.partition(" ")[2]
    if not (seeds := sorted(with_it.keys() & without.keys())):
        return row | {"verdict": "no result"}
    effect, margin = paired_effect([with_it[s] for s in seeds], [without[s] for s in seeds], resolution)
    verdict = (
        "within noise" if abs(effect) <= margin else "helps" if (effect > 0) == higher_is_better(metric) else "hurts"
    )
    return row | {"effect": effect, "low": effect - margin, "high": effect + margin, "verdict": verdict}
