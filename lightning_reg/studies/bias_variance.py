"""Where the error comes from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightning_reg.core.errors import InputError
from lightning_reg.diagnostics.decomposition import decompose
from lightning_reg.functional.targets import soft_targets
from lightning_reg.studies.grids import Grid, Over, grids_for, with_values
from lightning_reg.studies.study import RecipeLike, Study, StudyResult
from lightning_reg.studies.trial import Trial


def bias_variance(
    recipe: RecipeLike,
    over: Over | None = None,
    resamples: int = 10,
    *,
    noise: float | None = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    module: Any = None,
    data: Any = None,
) -> StudyResult:
    """Refit on bootstrap samples of the training split, and decompose the squared error on the validation split.

    For classification that error is the Brier score. The arguments not listed are those of `ablate`.

    Args:
        over: One key, as for `tune`, to draw the curve over.
        noise: The variance of the targets around the truth. Data cannot tell it from bias, so by default the two
            are given together.
    """
    if resamples < 2:
        raise InputError(f"resamples: a variance needs at least 2, got {resamples}.")
    with Study("bias-variance", recipe, out, jobs, module, data) as study:
        grid, *others = (
            grids_for(over, study.recipe, module) if over else [Grid("recipe", "choice", [study.recipe.name])]
        )
        if others:
            raise InputError("over: the curve is drawn over one key.")
        recipes = [with_values(study.recipe, {grid.key: value} if over else {}) for value in grid.values]
        study.open([recipes[len(recipes) // 2]])
        seed = study.recipe.get("seed", 0)
        # The seed of the weights changes with each sample; that of the splits does not.
        draws = [
            {"seed": seed + n, "data": {"resample": seed + n, "seed": study.recipe.get("data.seed", seed)}}
            for n in range(resamples)
        ]
        groups = [
            [
                Trial(f"{grid.key}={value}, sample {n}", own.merged(draw), keep_outputs=True)
                for n, draw in enumerate(draws)
            ]
            for value, own in zip(grid.values, recipes, strict=True)
        ]
        study.require_results(study.run([trial for group in groups for trial in group]))

        bias = "bias² + noise" if noise is None else "bias²"
        rows = []
        for value, group in zip(grid.values, groups, strict=True):
            files = [file for trial in group if (file := study.file_of(trial).with_suffix(".pt")).exists()]
            row = {grid.key: value, "refits": len(files)}
            if len(files) > 1:
                terms = asdict(decompose(*_predictions(files), noise or 0.0))
                row |= {"error": terms["error"], bias: terms["bias_squared"], "variance": terms["variance"]}
                row |= {} if noise is None else {"noise": noise}
            rows.append(row)
        scored = [row for row in rows if "error" in row]
        notes = (
            [f"The error is least at {grid.key}={min(scored, key=lambda row: row['error'])[grid.key]}."]
            if over and scored
            else []
        )
        from lightning_reg.studies.figures import decomposition

        return study.finish(
            "bias and variance", rows, StudyResult(study.folder, rows, notes), decomposition(scored, grid, bias)
        )


def _predictions(files: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = [torch.load(file, weights_only=True) for file in files]
    outputs, targets = torch.stack([pair[0] for pair in pairs]), pairs[0][1]
    if targets.is_floating_point():
        return outputs.reshape(len(files), len(targets), -1), targets.reshape(len(targets), -1)
    return outputs.softmax(dim=-1), soft_targets(targets, outputs.shape[-1])
