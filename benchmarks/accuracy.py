"""A recipe's test figures over several seeds, with and without its regularisers. It takes what `run` takes."""

import argparse
import statistics
import time

from lightning_reg.data.memo import remember_for
from lightning_reg.recipe.recipe import load_recipe
from lightning_reg.studies.experiment import Harness, RecipeExperiment
from lightning_reg.studies.trial import quiet

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["regularised", "unregularised"])
    arguments = parser.parse_args()
    remember_for("benchmark")
    for label in [arguments.only] if arguments.only else ["regularised", "unregularised"]:
        changes = [] if label == "regularised" else ["regularize=null"]
        start, runs = time.perf_counter(), []
        for seed in range(arguments.seeds):
            recipe = load_recipe(arguments.recipe, [*arguments.overrides, *changes, f"seed={seed}"])
            with quiet():
                runs.append(RecipeExperiment().fit(recipe, Harness(test=True)).scores)
        values = {
            name: [run[name] for run in runs] for name in ("test_acc", "test_ece", "test_rmse") if name in runs[0]
        }
        figures = (f"{name} {statistics.fmean(v):.4f} ±{statistics.pstdev(v):.4f}" for name, v in values.items())
        print(label, *figures, f"{(time.perf_counter() - start) / arguments.seeds:.0f} s a run", sep=" | ", flush=True)
