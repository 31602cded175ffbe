"""From a table's file to its first batch, as a ratio to `pandas.read_csv` on the same table in the same run."""

import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import lightning_reg as reg

TURNS = 5


def numbers(rows: int, columns: int, decimals: int | None = 4) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    values = rng.normal(size=(rows, columns - 1))
    frame = pd.DataFrame(values if decimals is None else values.round(decimals)).add_prefix("c")
    return frame.assign(y=rng.choice(["a", "b", "c"], rows))


def whole(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.apply(lambda column: column if column.name == "y" else (300 * column.abs()).astype(int))


def mixed(rows: int) -> pd.DataFrame:
    """An identifier, dates, categories, counts, and measurements with gaps."""
    rng = np.random.default_rng(0)
    frame = numbers(rows, 9, decimals=2)
    frame.iloc[::7, :3] = np.nan
    others = {"id": np.arange(rows), "day": np.datetime64("2020-01-01") + rng.integers(1500, size=rows)}
    others |= {f"n{place}": rng.poisson(20, rows) for place in range(4)}
    others |= {f"k{place}": rng.choice([f"kind {n}" for n in range(12)], rows) for place in range(5)}
    return frame.assign(**others)


def first_batch(path: Path) -> Any:
    return next(iter(reg.TabularDataModule(path, "y").train_dataloader()))


def seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def main() -> None:
    warnings.simplefilter("ignore")
    european = {"sep": ";", "decimal": ","}
    tables = {
        "200,000 × 20, all digits": (partial(numbers, 200_000, 20, None), {}),
        "200,000 × 20, 4 decimals": (partial(numbers, 200_000, 20), {}),
        "200,000 × 20, decimal commas": (partial(numbers, 200_000, 20), european),
        "200,000 × 20, whole numbers": (lambda: numbers(200_000, 20).pipe(whole), {}),
        "200,000 × 20, mixed": (partial(mixed, 200_000), {}),
        **{f"500 × {count:,}": (partial(numbers, 500, count), {}) for count in (1000, 3000, 10_000)},
    }
    print("| Table | `pandas.read_csv` | CSV | Parquet |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        text, parquet = Path(scratch, "t.csv"), Path(scratch, "t.parquet")
        for name, (make, style) in tables.items():
            frame = make()
            frame.to_csv(text, index=False, **style)
            frame.to_parquet(parquet)
            calls = (partial(pd.read_csv, text, **style), partial(first_batch, text), partial(first_batch, parquet))
            peer, *ours = np.median([[seconds(call) for call in calls] for _ in range(TURNS)], axis=0)
            print(f"| {name} | {peer:.2f} s | {' | '.join(f'{own / peer:.1f}×' for own in ours)} |", flush=True)


if __name__ == "__main__":
    main()
