"""Searching several settings at once, with Optuna. Its journal lets processes, and machines, share one search."""

import hashlib
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_reg.diagnostics.advice import higher_is_better
from lightning_reg.studies.grids import Grid, with_values
from lightning_reg.studies.study import Study
from lightning_reg.studies.trial import Pruned, Scores, Trial

MetricChoice = Callable[[Mapping[str, Any]], str]


@dataclass
class Candidate:
    values: dict[str, Any]
    folds: list[Scores]


def fold_trials(study: Study, values: dict[str, Any], folds: int | None) -> list[Trial]:
    name, recipe = (", ".join(f"{key}={value}" for key, value in values.items()), with_values(study.recipe, values))
    if folds is None:
        return [Trial(name, recipe)]
    return [Trial(f"{name}, fold {fold}", recipe.merged({"data": {"fold": [fold, folds]}})) for fold in range(folds)]


def _as_loss(scores: Mapping[str, Any], choose: MetricChoice) -> float:
    metric = choose(scores)
    return float(scores[metric]) * (-1 if higher_is_better(metric) else 1)


class _Pruning(Callback):
    def __init__(self, trial: Any, choose: MetricChoice) -> None:
        self._trial, self._choose, self._checks = trial, choose, 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._checks += 1
        self._trial.report(_as_loss(trainer.callback_metrics, self._choose), self._checks)
        # A regularised run starts slower and ends better, so its first third says nothing.
        if trainer.global_step >= trainer.estimated_stepping_batches / 3 and self._trial.should_prune():
            raise Pruned


def _open_search(study: Study, name: str, seed: int) -> Any:
    import optuna
    from optuna.storages import journal

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    path = str(study.folder / "optuna.log")
    storage = journal.JournalStorage(journal.JournalFileBackend(path, journal.JournalFileOpenLock(path)))
    sampler, pruner = optuna.samplers.TPESampler(seed=seed), optuna.pruners.MedianPruner()
    return optuna.create_study(storage=storage, study_name=name, sampler=sampler, pruner=pruner, load_if_exists=True)


def _try_one(
    study: Study, name: str, grids: list[Grid], folds: int | None, choose: MetricChoice, seed: int, slot: int
) -> None:
    from optuna.trial import TrialState

    search = _open_search(study, name, seed)
    asked = search.ask()
    values = {grid.key: grid.suggest(asked) for grid in grids}
    trials = fold_trials(study, values, folds)
    trials[0].callbacks.append(_Pruning(asked, choose))
    results: list[Scores] = []
    while len(results) < len(trials) and not (results and "failure" in results[-1]):
        results.append(study.run_here(trials[len(results)], slot))
    asked.set_user_attr("candidate", {"values": values, "folds": results})
    if "failure" in results[-1]:  # to the sampler a diverged trial is as poor as a pruned one
        search.tell(asked, state=TrialState.PRUNED)
    else:
        search.tell(asked, statistics.fmean(_as_loss(scores, choose) for scores in results))


def search_jointly(
    study: Study, grids: list[Grid], folds: int | None, count: int, choose: MetricChoice, metric: str | None
) -> list[Candidate]:
    question = (study.file_of(Trial("", study.recipe)).stem, grids, folds, metric)
    name = hashlib.sha256(repr(question).encode()).hexdigest()[:16]

    def finished() -> list[Any]:
        return [trial for trial in _open_search(study, name, 0).trials if trial.state.is_finished()]

    started = len(_open_search(study, name, 0).trials)
    seeds = range(started, started + count - len(finished()))
    study.side_by_side(partial(_try_one, study, name, grids, folds, choose), seeds)
    candidates = [Candidate(**trial.user_attrs["candidate"]) for trial in finished()]
    failed = ((c.values, c.folds[-1].get("failure", "pruned")) for c in candidates)
    study.failures += [f"{values} {failure}" for values, failure in failed if failure != "pruned"]
    return candidates
