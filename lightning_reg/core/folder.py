"""The folder that a run writes to."""

import csv
import io
import itertools
import json
import math
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_reg.core.errors import InputError
from lightning_reg.core.files import LOCK_FILE, locked, remove_partial_files, write_table, write_text
from lightning_reg.core.formats import FORMAT_VERSION, check_version
from lightning_reg.core.shell import command_line

JOB_FILE = "job.json"  # only under SLURM


def claim_folder(out: str | Path | None, name: str) -> Path:
    """Make a new folder, `out` or one under `runs/`. Creating a file claims it, so two runs never share one."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    numbered = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    for path in numbered if out is None else [Path(out).expanduser()]:
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            path.mkdir(parents=True, exist_ok=True)
            try:
                (path / "recipe.yaml").touch(exist_ok=False)
            except FileExistsError:
                continue
            return path
    hint = (
        f", or continue that run with {command_line(f'resume={out}')}" if RunFolder(path).manifest_path.exists() else ""
    )
    raise InputError(f"out: {str(out)!r} exists and is not empty. Choose another folder{hint}.")


def is_ours(folder: Path) -> bool:
    """Whether a folder is a run or a study, or the place where those go by default."""
    return (folder / "recipe.yaml").is_file() or (folder.name == "runs" and any(folder.glob("*/recipe.yaml")))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.metrics = path / "metrics.csv"
        self.best = path / "best.ckpt"
        self.last = path / "last.ckpt"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.manifest_path = path / "run.json"

    def manifest(self) -> dict[str, Any]:
        """What resuming and summing up need, beside the recipe."""
        if not self.manifest_path.is_file():
            raise InputError(f"{str(self.path)!r} is not the folder of a run: it has no {self.manifest_path.name}.")
        return read_json(self.manifest_path)

    def update_manifest(self, **values: Any) -> None:
        write_json(self.manifest_path, (self.manifest() if self.manifest_path.exists() else {}) | values)

    def has_results(self) -> bool:
        """Whether the run got as far as its first `last.ckpt`, which `metrics.csv` is written with."""
        return self.metrics.exists() or self.summary.exists() or "outcome" in self.manifest()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path / LOCK_FILE, self.path):
            remove_partial_files(self.path)
            yield

    def discard_if_unused(self) -> None:
        """Take back a folder in which nothing was trained, so that the mended command can use its name."""
        unused = {self.recipe.name, self.manifest_path.name, LOCK_FILE, JOB_FILE, "wandb"}
        if {path.name for path in self.path.iterdir()} <= unused:
            shutil.rmtree(self.path, ignore_errors=True)  # Windows keeps the lock until it is released

    def latest_metrics(self) -> Path:
        """Return `metrics.csv`, or the file that took its place because a spreadsheet had it open."""
        return self.path / Path(self.manifest().get("metrics", self.metrics.name)).name

    def history(self) -> list[dict[str, float]]:
        with self.latest_metrics().open(encoding="utf-8", newline="") as file:
            return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        check_version(stored, repr(str(path)))
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{str(path)!r} is damaged.") from None
    return stored


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    # NaN is not JSON.
    values = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    write_text(path, json.dumps(values | {"format_version": FORMAT_VERSION}, indent=2, ensure_ascii=False) + "\n")


def as_cell(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula. Numbers stay numbers."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    try:
        float(value)
    except ValueError:
        return f"'{value}"
    return value


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> Path:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    csv.writer(text).writerows(cells([columns, *([row.get(name) for name in columns] for row in rows)]))
    return write_table(path, text.getvalue())


def cells(rows: Iterable[Iterable[Any]]) -> Iterable[Iterable[Any]]:
    return (map(as_cell, row) for row in rows)
