"""Ranges for constructor arguments. One annotation checks both Python calls and recipe entries."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, get_type_hints

from annotated_types import Ge, Gt, Le, Lt
from pydantic import AllowInfNan, ConfigDict, TypeAdapter, ValidationError

Probability = Annotated[float, Ge(0), Le(1)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Positive = Annotated[float, Gt(0), AllowInfNan(False)]
NonNegative = Annotated[float, Ge(0), AllowInfNan(False)]
Count = Annotated[int, Ge(0)]
PositiveCount = Annotated[int, Ge(1)]

P = ParamSpec("P")
R = TypeVar("R")


class ArgumentError(ValueError):
    """An argument with a wrong value. `name` lets a recipe point at the setting that it came from."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


@functools.cache
def _adapter(function: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    hint = get_type_hints(function, include_extras=True).get(name, Any)
    return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))


def check_argument(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Return `value` as the type that `function` annotates `name` with, or raise `ArgumentError`."""
    try:
        return _adapter(function, name).validate_python(value)
    except ValidationError as error:
        wanted = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in error.errors())
        raise ArgumentError(name, f"should be {' or '.join(wanted)}, got {value!r}.") from None


def checked(function: Callable[P, R]) -> Callable[P, R]:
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
