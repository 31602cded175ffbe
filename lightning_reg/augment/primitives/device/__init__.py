"""The primitives in torch, on the batch's device. None reads a value back, so a GPU never has to wait."""

from lightning_reg.augment.primitives.device.crops import crop, resized_crop
from lightning_reg.augment.primitives.device.edits import edit
from lightning_reg.augment.primitives.device.mixing import mix, normalize, weighted_sum
from lightning_reg.augment.primitives.device.noise import add_noise, erase

__all__ = ["add_noise", "crop", "edit", "erase", "mix", "normalize", "resized_crop", "weighted_sum"]
