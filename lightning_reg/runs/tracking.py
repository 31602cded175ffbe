"""Following a run in Weights & Biases. Trouble there never ends training, and never holds up the exit for long."""

import os
import shutil
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_reg.core.arguments import checked
from lightning_reg.core.errors import ArgumentError, first_line
from lightning_reg.core.shell import command_line
from lightning_reg.recipe.entries import construct
from lightning_reg.recipe.recipe import Recipe, described, without_nulls
from lightning_reg.recipe.sweeps import differences, not_in
from lightning_reg.runs import wandb_client as client
from lightning_reg.runs.wandb_history import HistoryCopy

_STEP = "trainer/global_step"
_SECONDS_BEFORE_EXPLAINING = 3
_REPLACEABLE = "replaceable"  # marks an offline part whose rows the next part will repeat
_our_config_keys: dict[str, set[str]] = {}  # by joined run, so that the next recipe replaces the last one's


@contextmanager
def _survived(doing: str, failures: set[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if doing not in failures:
            cause = first_line(error) or type(error).__name__
            print(f"W&B failed while {doing} ({cause}). The run's folder has everything.", file=sys.stderr)
        failures.add(doing)


@contextmanager
def _explained_if_slow() -> Iterator[None]:
    message = "Waiting for W&B. If it does not answer, the run is recorded offline in a few seconds."
    timer = threading.Timer(_SECONDS_BEFORE_EXPLAINING, print, [message], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _configure(run: Any, settings: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Add the settings to the config that a sweep or the user has given, and return what was added."""
    for difference in differences(theirs, settings):
        print(f"This run uses {difference} as its W&B config says.", file=sys.stderr)
    missing = not_in(theirs, settings)
    run.config.update(missing, allow_val_change=True)
    return missing


def _how_to_upload(folder: Path) -> str:
    return f"recorded offline; upload it with: {command_line('wandb', 'sync', folder)}"


def study_notes(folder: Path) -> list[str]:
    """Say how to upload a study's trials, if some have not been."""
    logs = folder.glob("wandb/offline-run-*/*.wandb")
    count = sum(not log.with_suffix(".wandb.synced").exists() for log in logs)
    return [f"W&B: {count} trial(s) {_how_to_upload(folder.absolute() / 'wandb')}"] if count else []


class _Logger(WandbLogger):
    def __init__(self, run: Any, history: HistoryCopy, failures: set[str]) -> None:
        super().__init__(experiment=run)
        self._history, self._failures = history, failures

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = dict(metrics) if step is None else {**metrics, _STEP: step}
        with _survived("logging", self._failures):
            # A dead client can block each call for a long time.
            if self._history.add(row) and "logging" not in self._failures:
                self._send(row)

    def _send(self, row: dict[str, Any]) -> None:
        self.experiment.log(row)


class _GuestLogger(_Logger):
    """Plots our figures by the Trainer's step, and leaves the axes of the user's own alone."""

    _defined: frozenset[str] = frozenset({_STEP})

    def _send(self, row: dict[str, Any]) -> None:
        for name in row.keys() - self._defined:
            self.experiment.define_metric(name, step_metric=_STEP)
        self._defined = self._defined.union(row)
        super()._send(row)


class Tracker:
    """The `wandb` section of a recipe, and the run that it starts or joins."""

    @checked
    def __init__(
        self,
        project: str,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        notes: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        if forbidden := set(project) & set("/\\#?%:"):
            raise ArgumentError("project", f"cannot contain {min(forbidden)!r}. A team goes in wandb.entity.")
        self._options: dict[str, Any] = {
            "project": project,
            "entity": entity,
            "name": name,
            "group": group,
            "tags": tags,
            "notes": notes,
        }
        self._mode = mode
        self._failures: set[str] = set()
        self._joined: Any = None
        self._sends_files = True
        self._outage: Path | None = None  # a study's trials tell each other through this file
        self._results: tuple[Mapping[str, Any], Path | None] | None = None
        self._upload: Future[Any] | None = None
        self._ending: Future[Any] | None = None
        self.run: Any = None
        self.id: str | None = None  # of a run of our own, which a resume continues

    @classmethod
    def of(cls, recipe: Recipe, **defaults: Any) -> "Tracker | None":
        return cls._built(recipe, defaults) if without_nulls(recipe.section("wandb")) else None

    @classmethod
    def for_run(cls, recipe: Recipe) -> "Tracker | None":
        """A lone run is also followed without the section, if the program has a run open or an agent started it."""
        theirs = client.users_run()
        if theirs is None and not client.agents_run_id():
            return cls.of(recipe)
        project = os.environ.get("WANDB_PROJECT") if theirs is None else theirs.project
        tracker = cls._built(recipe, {"project": project or "uncategorized"})
        if theirs is not None and (tracker._mode != "offline" or theirs.offline):
            tracker._joined = theirs
            # The pictures show the user's data, and opening a run is not asking for those or the weights to be sent.
            tracker._sends_files = bool(without_nulls(recipe.section("wandb")))
        return tracker

    @classmethod
    def _built(cls, recipe: Recipe, defaults: dict[str, Any]) -> "Tracker":
        with recipe.blame("wandb"):
            return construct(cls, recipe.section("wandb"), defaults)

    def place(self, out: str | None) -> str | None:
        """All the runs of an agent have the same command, so each takes a folder inside `out`."""
        run_id = client.agents_run_id()
        if out is None or run_id is None or run_id in out:
            return out
        return str(Path(out, run_id))

    def start(self, recipe: Recipe, folder: Path, known_id: str | None) -> list[WandbLogger]:
        """Start a run, continue `known_id` or join the user's, and return the loggers for a Trainer."""
        self.id = known_id
        run_id = client.agents_run_id() or known_id or os.environ.get("WANDB_RUN_ID")
        if client.users_run() is not None and client.users_run().id == run_id:
            run_id = None
        loggers = self._start(recipe, folder, folder.name, run_id or _new_id(), "history")
        if loggers and self._joined is None:
            self.id = self.run.id
        return loggers

    def start_trial(self, recipe: Recipe, folder: Path, name: str, study_id: str) -> list[WandbLogger]:
        """Start a run of its own, which is offline if a trial of this study has found the server down."""
        self._outage = folder / "wandb" / f"outage-{study_id}"
        if self._outage.exists():
            self._mode = "offline"
        run_id = _new_id()
        return self._start(recipe, folder, name, run_id, f"history-{run_id}")

    def _start(self, recipe: Recipe, folder: Path, name: str, run_id: str, history: str) -> list[WandbLogger]:
        settings = without_nulls(described(recipe.settings))
        with _survived("starting", self._failures):
            mode = self._mode or client.default_mode()
            if mode == "disabled" or (self._joined is not None and self._joined.disabled):
                return []
            folder = folder.absolute()  # the client's service may have been started from another folder
            self._history = HistoryCopy(folder / "wandb" / history)
            if self._joined is not None:
                return [self._join(settings)]
            self._options |= {"name": self._options["name"] or name, "dir": folder}
            if mode not in ("offline", "dryrun"):
                self._connect(run_id)
            if self.run is None:
                self.run = client.open_run(run_id, mode="offline", **self._options)
            self._catch_up(self.run, settings)
            return [_Logger(self.run, self._history, self._failures)]
        return []

    def _join(self, settings: dict[str, Any]) -> WandbLogger:
        run = self.run = self._joined
        if run.project and run.project != self._options["project"]:
            print(f"Logging to the open W&B run, in {run.project}, so wandb.project is not used.", file=sys.stderr)
        ours = _our_config_keys.setdefault(run.id, set())
        ours.update(_configure(run, settings, {key: value for key, value in run.config.items() if key not in ours}))
        return _GuestLogger(run, self._history, self._failures)

    def _connect(self, run_id: str) -> None:
        with _survived("connecting", self._failures):
            if client.has_key():
                resume = "allow" if run_id == self.id else None
                self.run = client.open_run(run_id, mode="online", resume=resume, **self._options)
            else:
                print("There is no W&B key, so the run is recorded offline.", file=sys.stderr)
        if self.run is None:
            self._note_outage()

    def _note_outage(self) -> None:
        if self._outage:
            self._outage.touch()

    def _catch_up(self, run: Any, settings: dict[str, Any]) -> None:
        """Give a part of the run all that the server lacks, and put aside the offline parts that it replaces."""
        _configure(run, settings, {} if run.resumed else dict(run.config))
        run.define_metric(_STEP)
        run.define_metric("*", step_metric=_STEP)
        for row in self._history.rows(start=client.next_step(run)):
            run.log(row)
        part = Path(run.dir).parent
        for mark in list(part.parent.glob(f"offline-run-*-{run.id}*/{_REPLACEABLE}")):
            (part.parent / "replaced").mkdir(exist_ok=True)
            mark.parent.rename(part.parent / "replaced" / f"{mark.parent.name}-{_new_id()}")
        if run.offline:
            (part / _REPLACEABLE).touch()

    def finish(self, summary: Mapping[str, Any], pictures: Mapping[str, Any], checkpoint: Path | None) -> str | None:
        """Log the results and end a run of our own. Return where to find it, or how to upload it."""
        if self.run is None:
            return None
        self._results = summary, checkpoint if self._sends_files else None
        self._failures.add("interrupted")  # which stays if Ctrl-C ends the wait
        with _survived("saving the results", self._failures), _explained_if_slow():
            self._save_results(self.run, self._history.add_pictures(pictures) if pictures and self._sends_files else {})
        self._failures.remove("interrupted")
        return self._close()

    def _save_results(self, run: Any, pictures: dict[str, Any]) -> None:
        if self._results is None:
            return
        summary, checkpoint = self._results
        # W&B would show each figure's last value, which is not that of the delivered weights.
        run.summary.update(dict(summary))
        if checkpoint is None:  # and no pictures either
            return
        if run.offline:
            if pictures:
                run.log(pictures)
            client.record_model(run, checkpoint, summary)
        else:
            self._upload = client.upload(run, pictures, checkpoint, summary)

    def abandon(self) -> None:
        """End the run, if an error or a signal has kept `finish` from it."""
        if self.run is not None and (place := self._close()) and self._history.folder.exists():
            print(f"W&B: {place}", file=sys.stderr)

    def _close(self) -> str | None:
        # In a thread, so that Ctrl-C does not leave it half done. `abandon` then waits for the rest.
        self._ending = self._ending or client.in_background(self._end)
        place = self._ending.result()
        self.run = None
        return place

    def _end(self) -> str | None:
        run, exit_code = self.run, 1 if self._results is None else 0
        if self._joined is not None:
            if self._upload and not self._upload.done():
                return f"{run.url} (left open; best.ckpt has not been uploaded so far)"
            self._check_upload()
            return f"{run.url or 'the offline run'} (left open)"
        config = dict(run.config)
        with _survived("finishing", self._failures):
            run.finish(exit_code)
        if "finishing" not in self._failures:
            self._check_upload()
        place = None
        with _survived("recording offline", self._failures):
            if self._failures - {"connecting"} and self._history.folder.exists():
                # The client writes an artifact down only once the server has answered, so its own file is not whole.
                self._note_outage()
                run = client.open_run(run.id, mode="offline", **self._options)
                try:
                    self._catch_up(run, config)
                    self._save_results(run, {})  # the pictures came with the history
                finally:
                    run.finish(exit_code)
            place = _how_to_upload(Path(run.dir).parent) if run.offline else run.url
            if self._outage:  # a trial is never resumed
                shutil.rmtree(self._history.folder)
        return place

    def _check_upload(self) -> None:
        if self._upload:
            with _survived("uploading the checkpoint", self._failures):
                self._upload.result(timeout=2)


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
