"""Our own copy of the rows that a W&B run is sent.

The server stores a row under its place in the run, and the client numbers an offline run's rows from 0. So every part
of a run starts by sending again what the server lacks, which for an offline part is everything.
"""

import json
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any


def _fingerprint(row: Mapping[str, Any]) -> int:
    return hash(json.dumps({k: v for k, v in row.items() if k != "_timestamp"}, sort_keys=True, default=float))


class HistoryCopy:
    """A folder with a line of JSON for each row. A value that is text names a picture in the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "rows.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("a+b") as file:  # a full disk can leave half a line
            file.seek(0)
            lines = [line for line in file if line.endswith(b"\n")]
            file.truncate(sum(map(len, lines)))
        self._earlier = {_fingerprint(json.loads(line)) for line in lines}

    def add(self, metrics: Mapping[str, Any]) -> bool:
        """Return whether the row is new. A resume repeats those since its checkpoint."""
        row = {name: value for name, value in metrics.items() if isinstance(value, Real)}
        if self._earlier and _fingerprint(row) in self._earlier:
            return False
        self._append(row)
        return True

    def add_pictures(self, figures: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row to send."""
        files = {name: f"{name}-{time.time_ns()}.png" for name in figures}
        for name, figure in figures.items():
            figure.savefig(self.folder / files[name], dpi=110)
        self._append(files)
        return self._to_send(files)

    def rows(self, start: int) -> Iterator[dict[str, Any]]:
        with self._file.open(encoding="utf-8") as file:
            for line in islice(file, start, None):
                yield self._to_send(json.loads(line))

    def _append(self, row: dict[str, Any]) -> None:
        # Closed each time, since the client's own file loses its last rows when the process is killed.
        with self._file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row | {"_timestamp": time.time()}, default=float) + "\n")

    def _to_send(self, row: dict[str, Any]) -> dict[str, Any]:
        import wandb

        return {name: wandb.Image(str(self.folder / v)) if isinstance(v, str) else v for name, v in row.items()}
