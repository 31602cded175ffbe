"""What each regulariser adds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import InputError
from lightning_reg.core.metric_names import Mode
from lightning_reg.modules.by_task import MODULES
from lightning_reg.recipe.entries import switched_on
from lightning_reg.recipe.recipe import Recipe, parse_override
from lightning_reg.studies.criterion import Criterion
from lightning_reg.studies.study import RecipeLike, Study, StudyResult
from lightning_reg.studies.trial import Trial

Additions = str | Sequence[str] | Mapping[str, Any]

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
    standard_error = spread / math.sqrt(len(differences))
    return statistics.fmean(differences), float(t.ppf(0.975, len(differences) - 1)) * standard_error


def ablate(
    recipe: RecipeLike,
    seeds: int = 3,
    *,
    add: Additions = (),
    alone: bool = False,
    metric: str | None = None,
    mode: Mode | None = None,
    test: bool = False,
    out: str | Path | None = None,
    jobs: int | None = None,
    module: Any = None,
    data: Any = None,
) -> StudyResult:
    """Train the full recipe, no regulariser, and each one left out in turn, on the same seeds and splits.

    Args:
        recipe: A bundled name, a path, or the settings themselves.
        add: Regularisers that the recipe lacks, each tried on top of it: names such as "swa", settings such as
            "dropout.rate=0.2", or a mapping from names to their settings.
        alone: Add each regulariser to none, instead of taking it from all.
        metric: By default accuracy, or else RMSE, or else the loss.
        mode: Whether `metric` should fall ("min") or rise ("max"). It is needed unless the module's task, a logged
            torchmetrics object or the name tells.
        test: Score the test split, for a final table. Choose nothing by it.
        out: A new folder, or that of a study to continue.
        jobs: Trials side by side; by default one for each GPU, or each core.
        module: Makes your own LightningModule, from the settings under `model`.
        data: Its DataModule, or its training and validation loaders.
    """
    if seeds < 2:
        raise InputError(f"seeds: an interval needs at least 2, got {seeds}.")
    if metric and metric.startswith("test_") and not test:
        raise InputError(f"metric: {metric} needs --test, which scores the test split.")
    split = "test" if test else "val"
    leading = (next(iter(kind.task_class.headline)) for kind in MODULES.values())
    criterion = Criterion(metric, mode, tuple(f"{split}_{name}" for name in leading))
    with Study("ablate", recipe, out, jobs, module, data) as study:
        variants = _variants(study.recipe, add, alone)
        known = switched_on(study.recipe)  # the full recipe stands for these
        examples = [own for variant, own in variants.items() if variant.partition(" ")[2] not in known]
        study.open(examples, criterion, test)
        first_seed = study.recipe.get("seed", 0)
        runs = [(variant, first_seed + offset) for offset in range(seeds) for variant in variants]
        trials = [Trial(f"{v}, seed {s}", variants[v].merged({"seed": s}), test) for v, s in runs]
        results = dict(zip(runs, study.run(trials), strict=True))
        study.require_results(results.values())

        sample = next(scores for scores in results.values() if "failure" not in scores)
        metric = criterion.name_in(sample)
        values: dict[str, dict[int, float]] = {variant: {} for variant in variants}
        for (variant, seed), scores in results.items():
            if "failure" not in scores:
                values[variant][seed] = criterion.value_in(scores)
        resolution = 1 / sample.get(f"{split}_samples", math.inf) if metric.endswith("acc") else 0.0
        rows = [_row(variant, values, metric, criterion.mode_in(sample), resolution) for variant in variants]
        change = "adding it to no regulariser" if alone else "adding it to the others"
        note = f"Each effect is the change in {metric} from {change}, with its 95% interval over {seeds} paired seeds."
        table = [{"variant": variant, "seed": seed, **scores} for (variant, seed), scores in results.items()]
        from lightning_reg.studies.figures import effects

        return study.finish("what helps", table, StudyResult(study.folder, rows, [note]), effects(rows, metric))


def _variants(base: Recipe, add: Additions, alone: bool) -> dict[str, Recipe]:
    """Return each variant's recipe by its name, whose first word says what it is compared with."""
    names = switched_on(base)
    widened = base
    for change in _as_changes(add):
        for name, settings in change.items():
            if name in names:
                raise InputError(f"add: the recipe has {name} already. To choose its strength, use `tune`.")
            if settings is None:
                raise InputError(f"add: {name}=null adds nothing. To remove an entry, write regularize.{name}=null.")
            if _sets_again(widened.get(f"regularize.{name}"), settings):
                raise InputError(f"add: {name} is given two values. To choose between them, use `tune`.")
        widened = widened.merged({"regularize": change}, "--add")
    every = switched_on(widened)
    if not every:
        raise InputError("regularize: the recipe has no regulariser to ablate. Name some to try with --add.")
    kept = {_FULL: names, _NONE: []}
    for name in every:
        if alone:
            kept[f"only {name}"] = [name]
        elif name in names:
            kept[f"without {name}"] = [other for other in names if other != name]
        else:
            kept[f"with {name}"] = [*names, name]
    entries = widened.section("regularize")
    return {
        variant: replace(widened, settings=base.settings | {"regularize": {name: entries[name] for name in own}})
        for variant, own in kept.items()
    }


def _sets_again(earlier: Any, settings: Any) -> bool:
    if isinstance(earlier, Mapping) and isinstance(settings, Mapping):
        return bool(earlier.keys() & settings.keys())
    return earlier is not None


def _as_changes(add: Additions) -> Sequence[Mapping[str, Any]]:
    if isinstance(add, Mapping):
        return [add]
    items = (item.removeprefix("regularize.") for item in ([add] if isinstance(add, str) else add))
    return [parse_override(item if "=" in item else f"{item}={{}}") for item in items]


def _row(
    variant: str, values: dict[str, dict[int, float]], metric: str, mode: Mode, resolution: float
) -> dict[str, Any]:
    own = values[variant]
    row: dict[str, Any] = {"variant": variant, metric: statistics.fmean(own.values()) if own else None}
    if variant == _NONE:
        return row
    kind, _, name = variant.partition(" ")
    with_it, without = {"without": (values[_FULL], own), "with": (own, values[_FULL])}.get(kind, (own, values[_NONE]))
    row["effect of"] = name or "all"
    if not (seeds := sorted(with_it.keys() & without.keys())):
        return row | {"verdict": "no result"}
    effect, margin = paired_effect([with_it[s] for s in seeds], [without[s] for s in seeds], resolution)
    verdict = "within noise" if abs(effect) <= margin else "helps" if (effect > 0) == (mode == "max") else "hurts"
    return row | {"effect": effect, "low": effect - margin, "high": effect + margin, "verdict": verdict}
