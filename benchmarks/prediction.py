"""`predict` on a folder of images, against the bare model on batches that are ready in memory."""

import argparse
import tempfile
from pathlib import Path

import torch

import lightning_reg as reg
from benchmarks.timing import compare, ratio

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folder")
    arguments = parser.parse_args()
    predictor = reg.load(arguments.run)
    batches = [x for _, x in predictor.encoder.batches(arguments.folder, predictor.batch_size)]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        calls = {
            "bare": lambda: [predictor.module.model(x) for x in batches],
            "predict": lambda: predictor.write_csv(arguments.folder, Path(scratch, "p.csv")),
        }
        times = compare(calls, repeats=3)
    rate = sum(map(len, batches)) / times["predict"].median
    print(f"{rate:,.0f} images/s: {ratio(times['bare'], times['predict']):.0%} of the bare model's throughput")
