"""The primitives on the CPU: compiled loops and OpenCV, on channels-last memory."""

from lightning_reg.augment.primitives.cpu.crops import crop, resize_into, resized_crop
from lightning_reg.augment.primitives.cpu.edits import edit
from lightning_reg.augment.primitives.cpu.memory import as_batch
from lightning_reg.augment.primitives.cpu.mixing import mix, normalize, weighted_sum
from lightning_reg.augment.primitives.cpu.noise import add_noise, erase

__all__ = [
    "add_noise",
    "as_batch",
    "crop",
    "edit",
    "erase",
    "mix",
    "normalize",
    "resize_into",
    "resized_crop",
    "weighted_sum",
]
