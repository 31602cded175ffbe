"""Large outputs come from a pool, which must never lend out memory that someone still holds."""

import pytest
import torch

from lightning_reg import augment as A


@pytest.mark.parametrize(
    "hold",
    [lambda x: x, lambda x: x[1:, 0], lambda x: x.detach(), lambda x: x.numpy()[::2], torch.from_dlpack],
    ids=["tensor", "view", "detached", "array", "dlpack"],
)
def test_a_held_output_is_never_overwritten(hold):
    normalize, black = A.Normalize(0, 1), torch.zeros(8, 3, 64, 64, dtype=torch.uint8)
    held = hold(normalize(black))
    for _ in range(10):
        normalize(black + 255)
    assert not held.any()


def test_released_memory_is_used_again():
    normalize, images = A.Normalize(0, 1), torch.zeros(8, 3, 64, 64, dtype=torch.uint8)
    address = normalize(images).data_ptr()
    occupant = torch.empty(images.shape)  # would take the block if it had gone back to the system
    assert normalize(images).data_ptr() == address != occupant.data_ptr()
