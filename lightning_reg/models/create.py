"""A net from its name."""

from pkgutil import resolve_name
from typing import Any

from torch import nn

from lightning_reg.arguments import ArgumentError, check_names
from lightning_reg.errors import suggest

BUNDLED = {
    "small_net": "lightning_reg.models.small_net:SmallNet",
    "audio_net": "lightning_reg.models.audio_net:AudioNet",
    "text_net": "lightning_reg.models.text_net:TextNet",
    "table_net": "lightning_reg.models.table_net:TableNet",
    "linear": "lightning_reg.models.table_net:Linear",
    "transformer": "lightning_reg.models.transformer:Transformer",
}
HUGGING_FACE = "hf:"


def create_model(name: str, num_outputs: int, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    """Make a bundled net, a Hugging Face text encoder (`hf:NAME`), or any of timm's models."""
    if name in BUNDLED:
        if pretrained:
            raise ArgumentError("pretrained", f"{name} has no pretrained weights.")
        net = resolve_name(BUNDLED[name])
        check_names(net, arguments)
        return net(num_outputs, **arguments)
    if name.startswith(HUGGING_FACE):
        from lightning_reg.models.text_encoder import TextEncoder

        return TextEncoder(name.removeprefix(HUGGING_FACE), num_outputs, pretrained, **arguments)

    import timm

    if ":" not in name and not timm.is_model(name):
        raise ArgumentError(
            "name", f"unknown model {name!r}. {suggest(name, [*BUNDLED, *timm.list_models()])}"
        )
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=num_outputs, **arguments)
    except (TypeError, RuntimeError, OSError) as error:
        raise ArgumentError("name", f"timm could not make {name!r}: {str(error).splitlines()[0]}") from error
