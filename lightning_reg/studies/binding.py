"""What ties a study's finished trials to the data that they were trained on."""

from pathlib import Path
from typing import Any

from lightning_reg.core.errors import InputError
from lightning_reg.recipe.recipe import Recipe, described
from lightning_reg.runs.request import PATH_KEYS
from lightning_reg.studies.experiment import Experiment

_PATHS = [key.removeprefix("data.") for key in PATH_KEYS]


def bind(recorded: dict[str, Any], experiment: Experiment, recipe: Recipe, test: bool, folder: Path) -> dict[str, Any]:
    """Return what a study records about its data, or refuse if that has changed since `recorded`.

    The data is read with the settings that it was first read with, so that those given now may differ.
    """
    own = recipe.section("data")
    paths = {name: own.pop(name) for name in _PATHS if name in own}
    recorded = {"settings": {"seed": recipe.get("seed", 0), "data": described(own)}} | recorded
    recorded["paths"] = described(paths) | recorded.get("paths", {})
    as_first_read = Recipe(recipe.name, {"model": recipe.get("model")}, recipe.origins)
    as_first_read = as_first_read.merged(recorded["settings"]).merged({"data": paths})
    for name in ("samples", "samples with the test split") if test else ("samples",):
        found = experiment.fingerprint(as_first_read, test=name != "samples")
        if recorded.setdefault(name, found) != found:
            raise InputError(
                f"The data has changed since the trials in {str(folder)!r} were trained, so they cannot be compared "
                "with new ones. Choose another folder, or continue with the data as it was."
            )
    return recorded


def with_first_paths(settings: dict[str, Any], recipe: Recipe, recorded: dict[str, Any]) -> dict[str, Any]:
    """Return a trial's described settings as they were before the data moved, which is how its result is found."""
    data, now = settings.get("data") or {}, described(recipe.section("data"))
    moved = {
        name: path for name, path in recorded.get("paths", {}).items() if name in data and data[name] == now.get(name)
    }
    return settings | {"data": data | moved} if moved else settings
