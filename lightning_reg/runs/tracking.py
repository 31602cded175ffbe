"""Following a run in Weights & Biases. Trouble there never ends training."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger

from lightning_reg.core.arguments import checked
from lightning_reg.core.errors import ArgumentError, first_line
from lightning_reg.core.shell import command_line
from lightning_reg.recipe.entries import construct
from lightning_reg.recipe.recipe import Recipe, described, without_nulls


@contextmanager
def _survived(doing: str, failures: set[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if doing not in failures:
            cause = first_line(error)
            print(
                f"W&B failed while {doing} ({cause}). The run goes on, and its folder has everything.", file=sys.stderr
            )
        failures.add(doing)


class _Logger(WandbLogger):
    def __init__(self, run: Any) -> None:
        super().__init__(experiment=run)
        self._failures: set[str] = set()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._failures:  # a dead client can block each call for a long time
            with _survived("logging", self._failures):
                super().log_metrics(metrics, step)


class Tracker:
    """The `wandb` section of a recipe, and the run that it starts."""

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
            "group": group,
            "tags": tags,
            "notes": notes,
        }
        self._name, self._mode = name, mode
        self._failures: set[str] = set()
        self.run: Any = None

    @classmethod
    def of(cls, recipe: Recipe, **defaults: Any) -> "Tracker | None":
        if not without_nulls(recipe.section("wandb")):
            return None
        with recipe.blame("wandb"):
            return construct(cls, recipe.section("wandb"), defaults)

    def start(self, recipe: Recipe, folder: Path, name: str, run_id: str | None = None) -> list[WandbLogger]:
        """Start a run, or continue `run_id`, and return the loggers for a Trainer."""
        import wandb

        online = (self._mode or os.environ.get("WANDB_MODE", "online")) == "online"
        attempts = ["online", "offline"] if online else [self._mode]
        for mode in attempts:
            with _survived("connecting" if mode == "online" else "starting", self._failures):
                if mode == "online" and not wandb.login(prompt=False, verify=False):
                    print("There is no W&B key, so the run is recorded offline.", file=sys.stderr)
                    continue
                self.run = wandb.init(
                    **self._options,
                    name=self._name or name,
                    id=run_id,
                    resume="allow" if run_id and mode == "online" else None,
                    mode=mode,  # type: ignore[arg-type]
                    dir=folder.absolute(),  # its service may have been started from another folder
                    reinit="create_new",
                    settings=wandb.Settings(silent=True, console="off"),
                )
                self.run.config.update(without_nulls(described(recipe.settings)), allow_val_change=True)
                self.run.define_metric("trainer/global_step")
                self.run.define_metric("*", step_metric="trainer/global_step")
                return [_Logger(self.run)]
        return []

    def finish(self, summary: Mapping[str, Any], pictures: Mapping[str, Any], checkpoint: Path | None) -> str | None:
        """Log the results and end the run. Return where to find it, or how to upload it."""
        if self.run is None:
            return None
        import wandb

        with _survived("saving the results", self._failures), tempfile.TemporaryDirectory() as scratch:
            for name, figure in pictures.items():
                figure.savefig(Path(scratch, f"{name}.png"), dpi=110)
            if pictures:
                self.run.log({name: wandb.Image(str(Path(scratch, f"{name}.png"))) for name in pictures})
            # W&B would show each figure's last value, which is not that of the delivered weights.
            self.run.summary.update(dict(summary))
            if checkpoint is not None:
                artifact = wandb.Artifact(f"model-{self.run.id}", "model", metadata=dict(summary))
                artifact.add_file(str(checkpoint))
                self.run.log_artifact(artifact, aliases=["best"])
        return self.close(exit_code=0)

    def close(self, exit_code: int) -> str | None:
        run, self.run = self.run, None
        place = None
        with _survived("finishing", self._failures):
            if run is not None and not run.disabled:
                sync = command_line("wandb", "sync", Path(run.dir).parent)
                place = f"recorded offline; upload it with: {sync}" if run.offline else run.url
                run.finish(exit_code)
        return place
