"""One tensor for the input and the output embeddings."""

from torch import nn

from lightning_reg.core.errors import InputError


def tie_weights(embedding: nn.Embedding, output: nn.Linear) -> None:
    """Make `output` use the embedding's weight. Call it in the model's constructor, so that loading keeps the tie."""
    if embedding.weight.shape != output.weight.shape:
        raise InputError(
            f"An embedding of shape {tuple(embedding.weight.shape)} cannot be tied to an output layer of shape "
            f"{tuple(output.weight.shape)}. Both have to be vocabulary × width."
        )
    output.weight = embedding.weight
