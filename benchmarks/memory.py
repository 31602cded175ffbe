"""The peak memory of a run on extreme data, beside that of a run on ordinary data of the same kind."""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import soundfile

RNG = np.random.default_rng(0)


def table(classes: int) -> list[str]:
    rows = RNG.normal(size=(50_000, 10)).round(4)
    lines = (f"{','.join(map(str, row))},class {n % classes}" for n, row in enumerate(rows.tolist()))
    Path("t.csv").write_text("\n".join([",".join([*"abcdefghij", "y"]), *lines]))
    return ["tabular", "data.path=t.csv", "data.target=y", "trainer.max_epochs=1"]


def corpus(line_end: str) -> list[str]:
    words = ["".join(RNG.choice(list("abcdefghijklmnopqrstuvwxyz"), RNG.integers(2, 9))) for _ in range(5000)]
    lines = (" ".join(words[n] for n in line) for line in RNG.integers(len(words), size=(140_000, 12)))
    Path("book.txt").write_text(line_end.join(lines))
    short = ["trainer.max_steps=5", "data.val_fraction=0.002", "data.test_fraction=0.002"]
    return ["language-model", "data.path=book.txt", *short]


def clips(seconds: int) -> list[str]:
    for number in range(28):
        Path("clips", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        wave = RNG.integers(-3000, 3000, seconds * 16_000, np.int16)
        soundfile.write(Path("clips", "ab"[number % 2], f"{number}.wav"), wave, 16_000)
    return ["audio", "data.path=clips", "trainer.max_epochs=2"]


def peak_gb(make, argument) -> float:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        command = [sys.executable, "-m", "lightning_reg", "run", *make(argument)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{command} failed")
        return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    print("| Data | Peak | Ordinary data | Its peak | Ratio |\n|---|---|---|---|---|")
    for name, other, make, arguments in (
        ("50,000 rows in 5,000 classes", "In 5 classes", table, (5000, 5)),
        ("A corpus of 10 MB on one line", "On 140,000 lines", corpus, (" ", "\n")),
        ("28 clips of 30 minutes", "Of 10 seconds", clips, (1800, 10)),
    ):
        extreme, ordinary = (peak_gb(make, argument) for argument in arguments)
        print(f"| {name} | {extreme:.2f} GB | {other} | {ordinary:.2f} GB | {extreme / ordinary:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
