"""What a DataModule learns about its inputs, which prediction needs too."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from lightning_reg.data.paths import Opening

Names = dict[str, list[str]]  # what tells a batch's inputs apart: "file", or a table's identifier columns


@dataclass
class Encoder:
    """Turns new inputs into model inputs as evaluation does. Its fields are plain values, so it can be stored."""

    kind: ClassVar[str]

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        # Format 1 stored the encoding of the training file.
        return cls(**{name: value for name, value in fields.items() if name != "encoding"})

    def batches(self, source: Any, batch_size: int, opening: Opening | None = None) -> Iterator[tuple[Names, Tensor]]:
        """Yield the names of the inputs, where they have any, and their batch, in order."""
        raise NotImplementedError

    def example(self) -> Tensor:
        """Return a batch of two made-up inputs."""
        raise NotImplementedError

    def model_args(self) -> dict[str, Any]:
        """Return what a named model has to know about these inputs."""
        raise NotImplementedError

    def answering(self, x: Tensor, outputs: Tensor) -> Tensor:
        """Return the one row of a net's outputs that answers each input."""
        return outputs

    def output_names(self) -> list[str] | None:
        """Return what each output stands for, where that is not a class of the data."""
        return None

    def display(self, x: Tensor) -> Any:
        """Return a batch as a person would look at it: pictures, sentences or rows."""
        raise NotImplementedError
