"""The folder of a study, and running its trials side by side without repeating finished ones."""

import hashlib
import json
import os
import socket
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import joblib

from lightning_reg.core.cluster import Job, children_deaf_to_the_warning, requeued_on_warning, time_warning
from lightning_reg.core.errors import InputError, RunError
from lightning_reg.core.files import LOCK_FILE, checksum, locked, remove_partial_files, write_text
from lightning_reg.core.folder import claim_folder, read_json, write_json, write_rows
from lightning_reg.core.process import start_worker
from lightning_reg.core.progress import progress_bar
from lightning_reg.core.regularizer import name_of
from lightning_reg.core.shell import command_line
from lightning_reg.core.signals import stopped_by_signals
from lightning_reg.data.memo import remember_for
from lightning_reg.recipe.recipe import Recipe, described, is_object, load_recipe
from lightning_reg.runs.request import anchored
from lightning_reg.runs.tracking import Tracker, study_notes
from lightning_reg.studies.binding import bind, with_first_paths
from lightning_reg.studies.criterion import MODES, Criterion
from lightning_reg.studies.devices import Devices
from lightning_reg.studies.experiment import Experiment, OwnExperiment, RecipeExperiment
from lightning_reg.studies.trial import Scores, Trial, quiet, run_trial

RecipeLike = str | Path | Mapping[str, Any] | Recipe

_MANIFEST = "study.json"


@dataclass
class StudyResult:
    """A study's findings: `rows` is its table, and `best` the settings that `tune` chose."""

    folder: Path
    rows: list[dict[str, Any]]
    notes: list[str]
    best: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        table = [columns, *([_shown(row.get(name)) for name in columns] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in table
        )
        return "\n".join([*lines, *self.notes, f"Files are in {self.folder}."])


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def _by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Name a list of callbacks as a recipe would. A second one of a kind ends in `_2`."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        if not is_object(callback):
            raise InputError(f"regularize: should be a mapping of settings, or a list of callbacks; got {callback!r}.")
        name = name_of(type(callback))
        count = 1 + sum(type(other) is type(callback) for other in named.values())
        named[name if count == 1 else f"{name}_{count}"] = callback
    return named


def _called_in(folder: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    os.chdir(folder)  # a worker outlives its study, and the program may have changed its folder since
    return function(*arguments)


class Study:
    """Use it in a `with` block. Given the folder of an earlier study of its kind, it continues that one."""

    def __init__(
        self, kind: str, recipe: RecipeLike, out: str | Path | None, jobs: int | None, module: Any, data: Any
    ) -> None:
        if (module is None) != (data is None):
            raise InputError("Give both `module` and `data` to study your own module.")
        if jobs is not None and jobs < 1:
            raise InputError(f"jobs: should be at least 1, got {jobs}.")
        if isinstance(recipe, Mapping):
            base = load_recipe(recipe["extends"]) if "extends" in recipe else Recipe("study")
            settings = {key: value for key, value in recipe.items() if key != "extends"}
            if isinstance(settings.get("regularize"), list | tuple):
                settings["regularize"] = _by_name(settings["regularize"])
            recipe = base.merged(settings, "")
        elif not isinstance(recipe, Recipe):
            recipe = load_recipe(recipe)
        self.kind, self.recipe = kind, anchored(recipe)
        self._job = Job([kind, self.recipe.name, described(self.recipe.settings)])
        self._out = out or recipe.get("out") or recipe.get("resume") or self._job.earlier_folder(None)
        self.experiment: Experiment = RecipeExperiment() if module is None else OwnExperiment(module, data)
        self._devices = Devices(recipe, jobs)
        self.jobs = self._devices.jobs
        self._id = uuid.uuid4().hex
        self.failures: list[str] = []
        self._used: set[str] = set()  # devices
        self._notes: dict[str, None] = {}

    def __enter__(self) -> "Study":
        self._held = ExitStack()
        self._held.enter_context(requeued_on_warning(self._how_to_go_on))
        self._held.enter_context(stopped_by_signals(self._how_to_go_on))
        self._held.enter_context(self._devices.in_use())
        self._held.callback(remember_for, None)
        remember_for(self._id)
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def _how_to_go_on(self) -> str:
        if not hasattr(self, "folder"):
            return ""
        advice = f"Continue by running the same study with {command_line(f'out={self.folder}')}"
        return "\n".join([advice, *study_notes(self.folder)])

    def open(
        self, examples: Sequence[Recipe], criterion: Criterion | None = None, test: bool = False, shared: bool = False
    ) -> None:
        """Find the mistakes in some of the recipes to come, and only then make the folder.

        Args:
            test: Whether the trials score the test split.
            shared: Whether other machines may work in the folder at the same time.
        """
        out = Path(self._out or "").expanduser()
        manifest = read_json(out / _MANIFEST) if self._out and (out / _MANIFEST).is_file() else {}
        continues = manifest.get("study") == self.kind
        if continues:
            self._lock(out, shared)
        with quiet():
            for recipe in examples:
                Tracker.of(recipe)
                self._notes |= dict.fromkeys(self.experiment.check(recipe, test))
            if criterion and criterion.may_lack_a_mode and (figures := self.experiment.preview(examples[0])):
                criterion.mode_in(figures)
            self._data = bind(manifest.get("data", {}) if continues else {}, self.experiment, examples[0], test, out)
        self.folder = out if continues else claim_folder(self._out, f"{self.recipe.name}-{self.kind}")
        if not continues:
            self._lock(self.folder, shared)
        write_json(self.folder / _MANIFEST, (manifest if continues else {}) | {"study": self.kind, "data": self._data})
        write_text(self.folder / "recipe.yaml", self.recipe.as_yaml())
        (self.folder / "trials").mkdir(exist_ok=True)
        self._job.mark(self.folder)
        self._held.enter_context(self._job.working_in(self.folder))
        time_warning.heed()

    def _lock(self, folder: Path, shared: bool) -> None:
        self._held.enter_context(locked(folder / f"{LOCK_FILE}-{socket.gethostname()}", folder))
        if not shared:
            self._held.enter_context(locked(folder / LOCK_FILE, folder))
            self._held.callback(remove_partial_files, folder / "trials")  # of workers that were ended

    def write_recipe(self, name: str, recipe: Recipe) -> Path | None:
        """Write a recipe for users to run. If they have edited the earlier one, return where that is kept."""
        path, manifest, kept = self.folder / name, read_json(self.folder / _MANIFEST), None
        if path.exists() and name in manifest and (found := checksum(path)) != manifest[name]:
            kept = path.replace(path.with_stem(f"{path.stem}-edited-{found[:6]}"))
        write_text(path, recipe.as_yaml())
        write_json(self.folder / _MANIFEST, manifest | {name: checksum(path)})
        return kept

    def file_of(self, trial: Trial) -> Path:
        settings = described({key: value for key, value in trial.recipe.settings.items() if key != "wandb"})
        settings = with_first_paths(settings, self.recipe, self._data)
        identity = json.dumps([settings, trial.test, trial.keep_outputs], sort_keys=True, default=str)
        return self.folder / "trials" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"

    def run_here(self, trial: Trial) -> Scores:
        file = self.file_of(trial)
        if file.exists():
            return read_json(file)
        with self._devices.free_gpu() as gpu:
            return run_trial(self.experiment, trial, file, self._id, gpu)

    def run(self, trials: Sequence[Trial]) -> list[Scores]:
        """Return each trial's scores, in order. Trials with the same settings run once."""
        pending = {file: trial for trial in trials if not (file := self.file_of(trial)).exists()}
        done = dict(zip(pending, self.side_by_side(self.run_here, list(pending.values())), strict=True))
        results = [done.get(file) or read_json(file) for file in map(self.file_of, trials)]
        self.failures += [f"{t.name} {s['failure']}" for t, s in zip(trials, results, strict=True) if "failure" in s]
        return results

    def side_by_side(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if not items:
            return []
        # The same threads even for a lone trial, so that a result does not depend on what ran beside it.
        threads = max(1, joblib.cpu_count() // self.jobs)
        with joblib.parallel_config("loky", inner_max_num_threads=threads, initializer=start_worker):
            calls = (joblib.delayed(_called_in)(Path.cwd(), function, item) for item in items)
            with children_deaf_to_the_warning():
                results = joblib.Parallel(self.jobs, return_as="generator", batch_size=1, max_nbytes=None)(calls)
            with closing(results):  # which ends the workers, if a signal comes
                return list(progress_bar(iterable=results, total=len(items), unit="trial", leave=False))

    def finish(self, title: str, runs: Sequence[Mapping[str, Any]], result: StudyResult, figure: Any) -> StudyResult:
        """Write `results.csv`, with a row for each run, and `report.html`."""
        from lightning_reg.report.pages import write_page

        result.notes += self._notes
        if self._used:
            result.notes.append(f"The trials ran on {', '.join(sorted(self._used))}.")
        result.notes += [f"Left out: {failure}" for failure in dict.fromkeys(self.failures)]
        table = write_rows(
            self.folder / "results.csv",
            [{k: v for k, v in run.items() if k not in ("format_version", MODES)} for run in runs],
        )
        if table.name != "results.csv":
            result.notes.append(f"results.csv is open in another program, so the results are in {table.name}.")
        columns = list(dict.fromkeys(name for row in result.rows for name in row))
        values = {"result": result, "columns": columns, "figure": figure, "recipe": self.recipe.as_yaml()}
        write_page(self.folder / "report.html", "study.html", title=f"{self.recipe.name}: {title}", **values)
        result.notes += study_notes(self.folder)  # not on the page, which would go on saying it after the upload
        return result

    def require_results(self, results: Iterable[Scores]) -> None:
        """Raise if all failed, and note where the others ran."""
        results = list(results)
        self._used |= {scores["device"] for scores in results if "device" in scores}
        if all("failure" in scores for scores in results):
            raise RunError(f"No trial gave a result. The first: {self.failures[0]}")
