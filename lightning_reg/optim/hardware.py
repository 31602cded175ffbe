"""What a device does natively."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_reg.nn.modes import evaluation_mode


def has_native_bf16(device: torch.device) -> bool:
    """Elsewhere bfloat16 is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


@torch.no_grad()
def is_right_in_bf16(model: nn.Module, x: Tensor) -> bool:
    """On a CPU, torch's bfloat16 gradients are wrong for a strided convolution on a map within its padding.

    That happens when a deep net gets tiny images, such as a ResNet at 16 pixels.
    """
    strided = [m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd) and max(m.stride) > 1]
    if not x.is_cpu or not strided:
        return True
    too_small: list[bool] = []

    def check(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        sides = zip(inputs[0].shape[2:], layer.kernel_size, layer.stride, strict=True)
        too_small.extend(stride > 1 and side <= kernel // 2 for side, kernel, stride in sides)

    hooks = [layer.register_forward_pre_hook(check) for layer in strided]
    try:
        with evaluation_mode(model), torch.compiler.set_stance("force_eager"):
            model(x[:1])
    finally:
        for hook in hooks:
            hook.remove()
    return not any(too_small)
