"""A net from its name."""

from pkgutil import resolve_name
from typing import Any

from torch import nn

from lightning_reg.core.arguments import check_names, parameters_of
from lightning_reg.core.errors import ArgumentError, first_line, suggest

BUNDLED = {
    "small_net": "lightning_reg.models.small_net:SmallNet",
    "small_resnet": "lightning_reg.models.small_net:SmallResNet",
    "audio_net": "lightning_reg.models.audio_net:AudioNet",
    "text_net": "lightning_reg.models.text_net:TextNet",
    "table_net": "lightning_reg.models.table_net:TableNet",
    "linear": "lightning_reg.models.table_net:Linear",
    "transformer": "lightning_reg.models.transformer:Transformer",
}
HUGGING_FACE = "hf:"
# What DataModules say about their inputs. Each net takes the facts that it has a use for.
_INPUT_FACTS = {
    "in_chans",
    "img_size",
    "n_mels",
    "vocab_size",
    "tokens",
    "pad_id",
    "max_length",
    "num_features",
    "bin_edges",
}


def create_model(name: str, num_outputs: int, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    """Make a bundled net, a Hugging Face text encoder (`hf:NAME`), or any of timm's models."""
    if name.startswith(HUGGING_FACE):
        from lightning_reg.models.hugging_face import HuggingFaceClassifier

        arguments = _taken_by(HuggingFaceClassifier, name, arguments)
        return HuggingFaceClassifier(name.removeprefix(HUGGING_FACE), num_outputs, pretrained, **arguments)
    if name in BUNDLED:
        if pretrained:
            raise ArgumentError("pretrained", f"{name} has no pretrained weights.")
        net = resolve_name(BUNDLED[name])
        return net(num_outputs, **_taken_by(net, name, arguments))

    import timm

    if ":" not in name and not timm.is_model(name):
        raise ArgumentError("name", f"unknown model {name!r}. {suggest(name, [*BUNDLED, *timm.list_models()])}")
    try:
        # Transformers are built for one size, and timm fits their pretrained position embeddings to it.
        is_sized = ":" not in name and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        unused = _INPUT_FACTS - {"in_chans", *["img_size"] * is_sized}
        arguments = {key: value for key, value in arguments.items() if key not in unused}
        return timm.create_model(name, pretrained=pretrained, num_classes=num_outputs, **arguments)
    except (TypeError, RuntimeError, OSError) as error:
        hint = ". In a recipe, put model=null first to drop another net's settings." * isinstance(error, TypeError)
        raise ArgumentError("name", f"timm could not make {name!r}: {first_line(error)}{hint}") from error


def _taken_by(net: type, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(net)
    check_names(net, arguments.keys() - _INPUT_FACTS)
    for fact in _INPUT_FACTS & parameters.keys() - arguments.keys():
        if parameters[fact].default is parameters[fact].empty:
            raise ArgumentError("name", f"{name} needs `{fact}`, from the `model_args` of a DataModule of its kind.")
    return {key: value for key, value in arguments.items() if key in parameters}
