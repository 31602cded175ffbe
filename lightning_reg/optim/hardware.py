"""What a device does natively."""

import torch


def has_native_bf16(device: torch.device) -> bool:
    """Elsewhere bfloat16 is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")
