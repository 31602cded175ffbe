"""Ranges for constructor arguments. One annotation checks both Python calls and recipe entries."""

import functools
import inspect
import re
import reprlib
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_type_hints

from annotated_types import Ge, Gt, Le, Lt
from pydantic import AllowInfNan, ConfigDict, TypeAdapter, ValidationError

from lightning_reg.core.errors import ArgumentError, suggest
from lightning_reg.core.strength import DECADES, SHARES, Tried, strengths_of

Probability = Annotated[float, Ge(0), Le(1), SHARES]
Fraction = Annotated[float, Ge(0), Lt(1), SHARES]
Share = Annotated[Fraction, Gt(0)]
Positive = Annotated[float, Gt(0), AllowInfNan(False), DECADES]
NonNegative = Annotated[float, Ge(0), AllowInfNan(False), DECADES]
LearningRate = Annotated[Positive, Tried("log", (1e-5, 1e-4, 1e-3, 1e-2, 1e-1))]
Count = Annotated[int, Ge(0)]
PositiveCount = Annotated[int, Ge(1)]
AtLeastTwo = Annotated[int, Ge(2)]
FEW = Tried("linear", (1, 2, 3, 4, 5, 6))  # to annotate a count that is small


@functools.cache
def _adapter(function: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    hint = get_type_hints(function, include_extras=True).get(name, Any)
    return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))


def check_argument(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Return `value` as the type that `function` annotates `name` with, or raise `ArgumentError`."""
    try:
        result = _adapter(function, name).validate_python(value)
    except ValidationError as error:
        if error.errors()[0]["type"] == "too_short":
            raise ArgumentError(name, f"has too few values, got {reprlib.repr(value)}.") from None
        # Of a union's complaints, one about the range says more than those about the other types.
        details = [d for d in error.errors() if "than" in d["type"]] or error.errors()
        messages = (d["msg"].replace("a valid tuple", "a list in [brackets]") for d in details)
        wanted = dict.fromkeys(re.sub(r"^Input should be |, unable to .*", "", message) for message in messages)
        raise ArgumentError(name, f"should be {' or '.join(wanted)}, got {reprlib.repr(value)}.") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise ArgumentError(name, f"should be a number, got {value}.")
    return result


def parameters_of(target: Any) -> dict[str, inspect.Parameter]:
    """Return a constructor's named parameters, with those that it hands on through `**`, to parents or strengths."""
    found: dict[str, inspect.Parameter] = {}
    constructors = [vars(c)["__init__"] for c in target.__mro__[:-1] if "__init__" in vars(c)]
    for constructor in constructors:
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        found = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return found
    if not constructors:
        return found
    for name, strength in strengths_of(target).items():
        default = inspect.Parameter.empty if strength.default is None else strength.default
        found.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    return found


def check_names(target: Any, arguments: Collection[str], known: Collection[str] | None = None) -> None:
    """Refuse an argument that a class does not take, or that is not among `known`."""
    known = parameters_of(target) if known is None else known
    for name in arguments:
        if name not in known:
            raise ArgumentError(str(name), f"unknown setting. {suggest(str(name), known)}")


def checked[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments of each call against the annotations. For constructors, not for hot paths."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.annotation is not parameter.empty and parameter.kind < parameter.VAR_KEYWORD:
                bound.arguments[name] = check_argument(function, name, value)
        return function(*bound.args, **bound.kwargs)

    return call
