"""What a `run` command asks for: a recipe, and a new folder or a run to continue."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_reg.core.cluster import Job
from lightning_reg.core.errors import InputError
from lightning_reg.core.folder import RunFolder
from lightning_reg.recipe.recipe import Recipe, Tree, load_recipe, nested, parse_override, without_nulls

PATH_KEYS = ("data.path", "data.val_path", "data.test_path")
# Another model would not fit the weights, and data that is read or split otherwise would not be the run's.
_FIXED_ON_RESUME = ("seed", "model", "optimizer.name")
_FREE_DATA_KEYS = {
    *("path", "val_path", "test_path", "download", "encoding", "sheet", "batch_size", "num_workers", "cache_gb"),
    *("image_size", "mean", "std", "duration", "max_length"),
}


@dataclass
class Request:
    recipe: Recipe
    overrides: list[Tree]  # all that were given so far, for the next resume
    out: str | None
    resume: RunFolder | None
    stored: Recipe | None = None  # what the resumed run had until now
    job: Job | None = None  # unless the command names the run to continue


def resolve_request(name: str | Path | None, overrides: Iterable[str]) -> Request:
    """On a resume the run's earlier overrides still hold, and whatever is given now wins over them."""
    changes = [parse_override(override) for override in overrides]
    recipe = _merged(Recipe("") if name is None else load_recipe(name), changes)
    out, resume = recipe.get("out"), recipe.get("resume")
    changes = [anchored(Recipe("", change)).settings for change in changes if not change.keys() & {"out", "resume"}]
    if resume is None:
        if name is None:
            raise InputError("Name a recipe (`lightning-reg ls` lists them), or give resume=DIR.")
        recipe, out = anchored(recipe), out and str(out)
        job = Job([recipe.name, recipe.settings])
        if earlier := job.earlier_folder(out):
            # The job's own copy of the data may lie elsewhere now. A later command may have changed any other setting.
            paths = [nested(key, recipe.get(key)) for key in PATH_KEYS if recipe.get(key) is not None]
            return replace(_resumed(RunFolder(earlier), None, paths), job=job)
        return Request(recipe, changes, out, None, job=job)
    folder = RunFolder(Path(str(resume)).expanduser())
    if out is not None and Path(str(out)).expanduser().resolve() != folder.path.resolve():
        raise InputError("out: a resumed run goes on in its own folder. Copy the folder first to keep both.")
    return _resumed(folder, name, changes)


def _resumed(folder: RunFolder, name: str | Path | None, changes: list[Tree]) -> Request:
    manifest, stored = folder.manifest(), load_recipe(folder.recipe)
    base = stored if name is None else _merged(load_recipe(name), manifest["overrides"])
    recipe = anchored(_merged(_followed(base, manifest.get("folder"), folder.path), changes))
    recipe.name = manifest["name"]
    data_keys = sorted((recipe.section("data").keys() | stored.section("data").keys()) - _FREE_DATA_KEYS)
    for key in (*_FIXED_ON_RESUME, *(f"data.{key}" for key in data_keys)):
        if _fixed_part(recipe.get(key)) != _fixed_part(stored.get(key)):
            raise recipe.error(key, f"was {stored.get(key, 'the default')}, and cannot change when a run is resumed.")
    return Request(recipe, [*manifest["overrides"], *changes], None, folder, stored)


def _followed(recipe: Recipe, earlier: str | None, folder: Path) -> Recipe:
    """Find data that has moved together with the run, as when a whole project is copied to another machine."""
    for key in PATH_KEYS if earlier else ():
        path = Path(str(recipe.get(key)))
        if path.is_absolute() and not path.exists() and path.anchor == Path(str(earlier)).anchor:
            beside = os.path.normpath(folder.absolute() / os.path.relpath(path, earlier))
            recipe = recipe.merged(nested(key, beside)) if Path(beside).exists() else recipe
    return recipe


def _fixed_part(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        k: v for k, v in without_nulls(value).items() if k not in ("bf16", "compile", "channels_last", "class_weights")
    }


def _merged(recipe: Recipe, changes: Iterable[Tree]) -> Recipe:
    for change in changes:
        recipe = recipe.merged(change)
    return recipe


def anchored(recipe: Recipe) -> Recipe:
    """Leave out where the run goes, and make data paths hold from any folder."""
    recipe = Recipe(
        recipe.name, {k: v for k, v in recipe.settings.items() if k not in ("out", "resume")}, recipe.origins
    )
    for key in PATH_KEYS:
        path = Path(str(recipe.get(key))).expanduser()
        if recipe.get(key) is not None and path.exists():
            recipe = recipe.merged(nested(key, str(path.absolute())), recipe.origins.get(key, ""))
    return recipe
