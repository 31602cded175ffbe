"""The entries of a recipe's `regularize` section. Their keys are the arguments of these classes."""

import copy
import functools
import os
import sys
from importlib import import_module
from pkgutil import iter_modules, resolve_name
from typing import Any

from lightning_reg import callbacks
from lightning_reg.callbacks.early_stopping import EarlyStopping
from lightning_reg.core.arguments import check_names, parameters_of
from lightning_reg.core.errors import ArgumentError, suggest
from lightning_reg.core.strength import levels_of, strengths_of, switches_off
from lightning_reg.engine.packages import classes
from lightning_reg.recipe.recipe import OBJECT, Recipe, is_object, without_nulls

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
# It becomes an argument of the module, whose optimizer applies it.
WEIGHT_DECAY = "weight_decay"


@functools.cache
def _callbacks() -> dict[str, type]:
    """Return the classes in `callbacks/` that declare an `entry`."""
    files = (import_module(f"{callbacks.__name__}.{found.name}") for found in iter_modules(callbacks.__path__))
    kinds = (value for file in files for value in vars(file).values() if isinstance(value, type))
    return {vars(kind)["entry"]: kind for kind in kinds if vars(kind).get("entry")}


def is_callback(entry: Any) -> bool:
    return isinstance(entry, classes("Callback"))


def imported(path: Any, argument: str) -> Any:
    """Return what an import path names. As with `python -m`, the current folder is searched too."""
    if callable(path):  # in settings that were given from Python
        return path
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
    if issubclass(target, classes("Callback")):  # a crop's size means nothing to it
        supplied = {name: value for name, value in supplied.items() if name != "size"}
    if issubclass(target, EarlyStopping):
        supplied = supplied | {"mode": "auto"}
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
    return {*_callbacks(), *transforms, WEIGHT_DECAY} - {_OWN}


def check_entry_names(recipe: Recipe, kind: str | None) -> None:
    known = entry_names(kind)
    for name, value in recipe.section("regularize").items():
        if name not in known and not _is_users_own(value):
            other = next((other for other, names in _TRANSFORMS.items() if name in names), None)
            hint = f"It is for recipes on {other} data." if other else suggest(str(name), known)
            raise recipe.error(f"regularize.{name}", f"unknown regulariser. {hint}")


def _is_users_own(value: Any) -> bool:
    return is_object(value) or (isinstance(value, dict) and bool(value.keys() & {"class_path", OBJECT}))


def build_entries(recipe: Recipe, kind: str | None, supplied: dict[str, Any]) -> dict[str, Any]:
    """Return the callbacks and the transforms by name, the transforms in their order.

    An entry whose strength is 0 is left out, so that a study or a sweep can try going without it.
    """
    built = {}
    for name in switched_on(recipe):
        if name != WEIGHT_DECAY:
            with recipe.blame(f"regularize.{name}"):
                built[name] = _build(recipe, name, kind, supplied)
    places = list(_TRANSFORMS.get(kind, [_OWN]))
    names = sorted(built, key=lambda name: places.index(name if name in places else _OWN))
    return {name: built[name] for name in names if built[name] is not None}


def switched_on(recipe: Recipe) -> list[str]:
    return [name for name, value in recipe.section("regularize").items() if value is not None and value is not False]


def entry_class(recipe: Recipe, name: str, kind: str | None) -> Any:
    """Return what makes an entry, or None if that is not a class of ours or the user's."""
    value = recipe.get(f"regularize.{name}")
    if _is_users_own(value):
        given = {OBJECT: value} if is_object(value) else value
        return type(given[OBJECT]) if OBJECT in given else imported(given["class_path"], "class_path")
    if transform := _TRANSFORMS.get(kind, {}).get(name):
        return resolve_name(f"lightning_reg.augment:{transform}")
    return _callbacks().get(name)


def entry_arguments(recipe: Recipe, name: str, target: Any) -> dict[str, Any]:
    value = recipe.get(f"regularize.{name}")
    if value is True or is_object(value):
        return {} if value is True else {OBJECT: value}
    if type(value) in (int, float) and (strength := only_strength(target)):
        return {strength: value}
    return recipe.section(f"regularize.{name}")


def only_strength(target: Any) -> str | None:
    """Return the argument that a bare number stands for, as in `label_smoothing: 0.1`."""
    if not isinstance(target, type):
        return None
    names = [name for name, s in strengths_of(target).items() if s.scales and name in parameters_of(target)]
    return names[0] if len(names) == 1 else None


def _build(recipe: Recipe, name: str, kind: str | None, supplied: dict[str, Any]) -> Any:
    target = entry_class(recipe, name, kind)
    arguments = entry_arguments(recipe, name, target)
    if target is None:
        return _albumentations(arguments)
    if OBJECT in arguments:
        return _changed_copy(arguments.pop(OBJECT), arguments)
    is_users = arguments.pop("class_path", None) is not None
    if isinstance(target, type):
        check_names(target, arguments)
        if switches_off(target, arguments, {name: p.default for name, p in parameters_of(target).items()}):
            return None
    try:
        return construct(target, arguments, supplied)
    except (TypeError, ValueError) as error:
        if isinstance(error, ArgumentError) or not is_users:
            raise
        raise ArgumentError("class_path", f"{target.__name__} refused its arguments: {error}") from None


def _changed_copy(original: Any, changes: dict[str, Any]) -> Any:
    """Each trial gets a copy of a user's object, so that none starts from another's state."""
    twin = copy.deepcopy(original)
    check_names(None, changes, [name for name in dir(twin) if not name.startswith("_")])
    for name, value in changes.items():
        setattr(twin, name, value)
    return None if switches_off(type(twin), changes, levels_of(twin).full) else twin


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
