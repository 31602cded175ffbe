"""Searching several settings at once, with Optuna. Its journal lets processes, and machines, share one search."""

import hashlib
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_reg.engine.packages import Callback
from lightning_reg.engine.run_state import declared_modes, is_checking
from lightning_reg.studies.criterion import MODES, Criterion
from lightning_reg.studies.grids import Grid, with_values
from lightning_reg.studies.study import Study
from lightning_reg.studies.trial import Pruned, Scores, Trial


@dataclass
class Candidate:
    values: dict[str, Any]
    folds: list[Scores]


def fold_trials(study: Study, values: dict[str, Any], folds: int | None) -> list[Trial]:
    name, recipe = (", ".join(f"{key}={value}" for key, value in values.items()), with_values(study.recipe, values))
    if folds is None:
        return [Trial(name, recipe)]
    return [Trial(f"{name}, fold {fold}", recipe.merged({"data": {"fold": [fold, folds]}})) for fold in range(folds)]


class _Pruning(Callback):
    def __init__(self, trial: Any, criterion: Criterion) -> None:
        self._trial, self._criterion, self._checks = trial, criterion, 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_checking(trainer):
            return
        self._checks += 1
        self._trial.report(
            self._criterion.as_loss({**trainer.callback_metrics, MODES: declared_modes(trainer)}), self._checks
        )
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


def _try_one(study: Study, name: str, grids: list[Grid], folds: int | None, criterion: Criterion, seed: int) -> None:
    from optuna.trial import TrialState

    search = _open_search(study, name, seed)
    asked = search.ask()
    values = {grid.key: grid.suggest(asked) for grid in grids}
    trials = fold_trials(study, values, folds)
    trials[0].callbacks.append(_Pruning(asked, criterion))
    results: list[Scores] = []
    while len(results) < len(trials) and not (results and "failure" in results[-1]):
        results.append(study.run_here(trials[len(results)]))
    asked.set_user_attr("candidate", {"values": values, "folds": results})
    if "failure" in results[-1]:  # to the sampler a diverged trial is as poor as a pruned one
        search.tell(asked, state=TrialState.PRUNED)
    else:
        search.tell(asked, statistics.fmean(map(criterion.as_loss, results)))


def search_jointly(
    study: Study, grids: list[Grid], folds: int | None, count: int, criterion: Criterion
) -> list[Candidate]:
    question: tuple[Any, ...] = (study.file_of(Trial("", study.recipe)).stem, grids, folds, criterion.metric)
    if criterion.mode is not None:  # a search in the other direction is another one
        question += (criterion.mode,)
    name = hashlib.sha256(repr(question).encode()).hexdigest()[:16]

    def finished() -> list[Any]:
        return [trial for trial in _open_search(study, name, 0).trials if trial.state.is_finished()]

    started = len(_open_search(study, name, 0).trials)
    seeds = range(started, started + count - len(finished()))
    study.side_by_side(partial(_try_one, study, name, grids, folds, criterion), seeds)
    candidates = [Candidate(**trial.user_attrs["candidate"]) for trial in finished()]
    failed = ((c.values, c.folds[-1].get("failure", "pruned")) for c in candidates)
    study.failures += [f"{values} {failure}" for values, failure in failed if failure != "pruned"]
    return candidates
