"""What has to hold before a run goes on from its folder."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_reg.core.errors import InputError
from lightning_reg.core.folder import RunFolder
from lightning_reg.recipe.recipe import Recipe
from lightning_reg.serve.stored import read_checkpoint


def last_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """Return the checkpoint to go on from, or None if the run had saved nothing, and so can start again."""
    if not folder.last.exists():
        if folder.has_results():
            raise InputError(
                f"{str(folder.last)!r} is missing, so the run cannot go on, and starting again would replace its "
                "results. Restore that file, or start a new run from its recipe.yaml."
            )
        return None
    checkpoint = read_checkpoint(folder.last)
    if "loops" not in checkpoint or "optimizer_states" not in checkpoint:
        raise InputError(f"{str(folder.last)!r} holds only weights, so the run cannot go on. Restore it from a copy.")
    return checkpoint


def check_place_in_epoch(recipe: Recipe, earlier: Recipe, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Format 1 counted batches and not samples, so inside an epoch its batches cannot change their size."""
    resume = checkpoint.get("ExactResume")
    if not resume or resume["position"]["epoch_ended"] or checkpoint["lightning_reg"]["format_version"] > 1:
        return
    if recipe.get("data.batch_size") != earlier.get("data.batch_size") or trainer.world_size != len(
        resume["processes"]
    ):
        raise InputError(
            "This run is of format 1 and stopped inside an epoch. Resume it with its own batch size and number of "
            "processes until it has saved again; after that they can change."
        )
