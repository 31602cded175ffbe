"""The entries of a recipe's `regularize` section. Their keys are the arguments of these classes."""

import os
import sys
from pkgutil import resolve_name
from typing import Any

from lightning.pytorch import Callback

from lightning_reg.core.arguments import check_names, parameters_of
from lightning_reg.core.errors import ArgumentError, suggest
from lightning_reg.recipe.recipe import Recipe, without_nulls

_CALLBACKS = {
    "mix": "Mix",
    "progressive_resizing": "ProgressiveResizing",
    "stochastic_depth": "StochasticDepth",
    "dropout": "DropoutSchedule",
    "ghost_batch_norm": "GhostBatchNorm",
    "sam": "SAM",
    "penalty": "WeightPenalty",
    "max_norm": "MaxNorm",
    "spectral_norm": "SpectralNorm",
    "ema": "EMA",
    "swa": "SWA",
    "early_stopping": "EarlyStopping",
}
_OWN = "*"  # where a user's own transforms go
# Transforms run in this order, wherever they stand in a recipe.
_TRANSFORMS: dict[str | None, dict[str, str]] = {
    "image": {
        "resized_crop": "RandomResizedCrop",
        "albumentations": "",
        _OWN: "",
        "crop": "RandomCrop",
        "flip": "RandomHorizontalFlip",
        "rotation": "RandomRotation",
        "color_jitter": "ColorJitter",
        "auto_augment": "AutoAugment",
        "rand_augment": "RandAugment",
        "trivial_augment": "TrivialAugmentWide",
        "aug_mix": "AugMix",
        "noise": "GaussianNoise",
        "erasing": "RandomErasing",
    },
    "audio": {
        "pitch_shift": "PitchShift",
        "time_stretch": "TimeStretch",
        "noise": "AddNoise",
        _OWN: "",
        "equalizer": "RandomEqualizer",
        "spec_augment": "SpecAugment",
    },
    "text": {
        "back_translation": "BackTranslation",
        "synonyms": "SynonymReplacement",
        _OWN: "",
        "masking": "RandomMasking",
        "span_masking": "SpanMasking",
    },
    "tabular": {"noise": "FeatureNoise", _OWN: ""},
    "corpus": {_OWN: "", "masking": "RandomMasking", "span_masking": "SpanMasking"},
}
# These become arguments of the module.
_MODULE_ENTRIES = {"weight_decay": None, "label_smoothing": "epsilon"}


def imported(path: Any, argument: str) -> Any:
    """Return what an import path names. As with `python -m`, the current folder is searched too."""
    if os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        return resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(argument, f"cannot import {path!r}: {error}.") from None


def construct(target: Any, arguments: dict[str, Any], supplied: dict[str, Any]) -> Any:
    """Call a class with a recipe's arguments, and with those of `supplied` that it takes and was not given."""
    if not isinstance(target, type):
        return target(**without_nulls(arguments))
    if issubclass(target, Callback):  # a crop's size means nothing to it
        supplied = {name: value for name, value in supplied.items() if name != "size"}
    parameters = parameters_of(target)
    check_names(target, arguments)
    given = {name: value for name, value in arguments.items() if value is not None}
    given = {name: value for name, value in supplied.items() if name in parameters} | given
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in given:
            raise ArgumentError(name, "is needed.")
    return target(**given)


def entry_names(*kinds: str | None) -> set[str]:
    """Return the names for these kinds of data, or for all."""
    transforms = (name for kind in kinds or _TRANSFORMS for name in _TRANSFORMS.get(kind, ()))
    return {*_CALLBACKS, *transforms, *_MODULE_ENTRIES} - {_OWN}


def check_entry_names(recipe: Recipe, kind: str | None) -> None:
    known = entry_names(kind)
    for name, value in recipe.section("regularize").items():
        if name not in known and not (isinstance(value, dict) and "class_path" in value):
            other = next((other for other, names in _TRANSFORMS.items() if name in names), None)
            hint = f"It is for recipes on {other} data." if other else suggest(str(name), known)
            raise recipe.error(f"regularize.{name}", f"unknown regulariser. {hint}")


def module_arguments(recipe: Recipe) -> dict[str, Any]:
    """Return the decay and the smoothing, which are 0 when they are absent."""
    smoothing = recipe.get("regularize.label_smoothing", 0.0)
    if smoothing is True or isinstance(smoothing, dict):
        with recipe.blame("regularize.label_smoothing"):
            check_names(None, _arguments(recipe, "label_smoothing"), ["epsilon"])
        smoothing = recipe.get("regularize.label_smoothing.epsilon", 0.1)
    return {"weight_decay": recipe.get("regularize.weight_decay") or 0.0, "label_smoothing": smoothing or 0.0}


def build_entries(recipe: Recipe, kind: str | None, supplied: dict[str, Any]) -> dict[str, Any]:
    """Return the callbacks and the transforms by name, the transforms in their order."""
    built = {}
    for name in switched_on(recipe):
        if name not in _MODULE_ENTRIES:
            with recipe.blame(f"regularize.{name}"):
                built[name] = _build(name, _arguments(recipe, name), kind, supplied)
    places = list(_TRANSFORMS.get(kind, [_OWN]))
    return {name: built[name] for name in sorted(built, key=lambda n: places.index(n if n in places else _OWN))}


def switched_on(recipe: Recipe) -> list[str]:
    return [name for name, value in recipe.section("regularize").items() if value is not None and value is not False]


def _arguments(recipe: Recipe, name: str) -> dict[str, Any]:
    return {} if recipe.get(f"regularize.{name}") is True else recipe.section(f"regularize.{name}")


def _build(name: str, arguments: dict[str, Any], kind: str | None, supplied: dict[str, Any]) -> Any:
    if "class_path" in arguments:
        target = imported(arguments.pop("class_path"), "class_path")
        try:
            return construct(target, arguments, supplied)
        except ArgumentError:
            raise
        except (TypeError, ValueError) as error:
            raise ArgumentError("class_path", f"{target.__name__} refused its arguments: {error}") from None
    if name == "albumentations":
        return _albumentations(arguments)
    path = (
        f"lightning_reg:{_CALLBACKS[name]}"
        if name in _CALLBACKS
        else f"lightning_reg.augment:{_TRANSFORMS[kind][name]}"
    )
    return construct(resolve_name(path), arguments, supplied)


def _albumentations(serialised: dict[str, Any]) -> Any:
    """Take what `albumentations.to_dict` gives."""
    import albumentations
    from albumentations.core.serialization import SERIALIZABLE_REGISTRY

    check_names(None, serialised, ["transform", "__version__"])

    def check(step: dict[str, Any]) -> None:
        # albumentations itself only warns of an argument that it does not know.
        name = str(step.get("__class_fullname__")).rpartition(".")[2]
        if name not in SERIALIZABLE_REGISTRY:
            raise ArgumentError("transform", f"unknown transform {name!r}. {suggest(name, SERIALIZABLE_REGISTRY)}")
        known = {*parameters_of(SERIALIZABLE_REGISTRY[name]), "__class_fullname__"}
        for key in step.keys() - known:
            raise ArgumentError("transform", f"{name} has no argument {key!r}. {suggest(key, known)}")
        for inner in step.get("transforms", ()):
            check(inner)

    try:
        check(serialised["transform"])
        return albumentations.from_dict(serialised)
    except ArgumentError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArgumentError(
            "transform", f"is not a serialised pipeline: {' '.join(str(error).split())[:200]}"
        ) from None
