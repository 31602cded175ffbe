"""A model's answers, and the CSV file that holds them."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from lightning_reg.core.errors import InputError
from lightning_reg.core.files import locked_output, replacing
from lightning_reg.core.folder import cells
from lightning_reg.core.progress import progress_bar
from lightning_reg.data.names import is_named_like_an_id

_ANSWERS = re.compile(r"prediction\tconfidence(\tspread)?(\tentropy)?(\tp\([^\t]*\))*")
_IS_THE_USERS = "exists, and is not just earlier predictions. Choose another file, or add --force."


@dataclass
class Predictions:
    """One entry for each input, in order. What does not apply is None.

    Attributes:
        prediction: The class's name, the value of a regression, or a language model's next token.
        confidence: Its calibrated probability.
        spread: With `samples`, the standard deviation of that probability, or of the value.
        entropy: With `samples`, that of the mean probabilities, in nats.
        probabilities: `N×K`, in the order of `Predictor.classes`.
        identifiers: A table's identifier columns, by name.
    """

    file: np.ndarray | None
    prediction: np.ndarray
    confidence: np.ndarray | None = None
    spread: np.ndarray | None = None
    entropy: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    identifiers: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.prediction)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
        columns: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        identifiers = {name: np.concatenate([p.identifiers[name] for p in parts]) for name in parts[0].identifiers}
        return replace(parts[0], **columns, identifiers=identifiers)


def write_predictions(parts: Iterable[Predictions], out: Path, classes: Sequence[str] | None, force: bool) -> int:
    """Write a row for each answer, with a column for each of `classes`, and return their number."""
    if (out.exists() and not out.is_file()) or out.suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"The predictions go into a CSV file, not into {str(out)!r}.")
    path, count = out.resolve() if out.is_symlink() else out, 0
    with locked_output(path), replacing(path) as file, progress_bar(unit=" inputs", leave=False, delay=1) as bar:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
        for part in parts:
            columns = _columns(part, count, classes)
            if not count:
                if path.exists() and not force and not _holds_only_predictions(path, list(columns)):
                    raise InputError(f"{str(out)!r} {_IS_THE_USERS}")
                writer.writerows(cells([columns]))
            writer.writerows(cells(zip(*columns.values(), strict=True)))
            count += len(part)
            bar.update(len(part))
        if not count:
            raise InputError("There are no inputs to predict.")
    return count


def _columns(part: Predictions, rows_before: int, classes: Sequence[str] | None) -> dict[str, Any]:
    columns: dict[str, Any] = dict(part.identifiers) if part.file is None else {"file": part.file}
    columns = columns or {"row": range(rows_before + 1, rows_before + len(part) + 1)}
    columns["prediction"] = part.prediction
    columns["confidence"] = [None] * len(part) if part.confidence is None else part.confidence
    columns |= {name: values for name in ("spread", "entropy") if (values := getattr(part, name)) is not None}
    if classes and part.probabilities is not None:
        columns |= {f"p({name})": p for name, p in zip(classes, part.probabilities.T, strict=True)}
    return columns


def _holds_only_predictions(path: Path, columns: list[str]) -> bool:
    """Whether a file is empty or has just our columns. One to which the user has added cells is theirs."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file, suppress(csv.Error):
        rows = csv.reader(file)
        if (names := next(rows, None)) is None:
            return True
        labels = list(takewhile(lambda name: name != "prediction", names))
        is_one_of_ours = len(labels) == 1 and (labels[0] == "file" or is_named_like_an_id(labels[0]))
        if not labels or is_one_of_ours or labels == columns[: columns.index("prediction")]:
            return bool(_ANSWERS.fullmatch("\t".join(names[len(labels) :]))) and all(len(r) == len(names) for r in rows)
    return False
