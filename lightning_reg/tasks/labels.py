"""Following a batch's labels through a user's step, to the loss that they reach.

The step gets its own labels, as a subclass of `Tensor` that hands its mark on to what is made from them. Only
operations on the labels pay for that. Afterwards they are plain tensors again.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_reg.core.task import Target
from lightning_reg.tasks.losses import DISTANCES, LOSSES, softened_loss

# The mix can be followed through these. After any other operation the loss takes the labels that the step sees,
# which were drawn from the mix and so give the same loss on average.
_REARRANGING = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"}
    | {"contiguous", "clone", "detach", "expand", "expand_as", "repeat", "pad", "__getitem__"}
    | {"t", "swapaxes", "ravel", "unflatten", "narrow", "flip", "roll", "tile", "repeat_interleave", "T", "data"}
)
_CASTS = frozenset({"to", "type", "type_as", "long", "int", "float", "double", "half", "bfloat16", "bool"})
_ELEMENTWISE = frozenset({"add", "sub", "__rsub__", "mul", "div", "eq", "__eq__", "ne", "gt", "ge", "lt", "le"})
# The labels may be any argument of these, as in `table[labels]` and `torch.where(known, labels, -100)`.
_CHOOSING = frozenset({"where", "cat", "concat", "stack", "__getitem__"})


@dataclass
class LossCall:
    """Labels have reached a loss. `function` is None for that of one of our tasks."""

    entry: Any
    function: Any
    outputs: Tensor
    labels: Tensor
    arguments: dict[str, Any]
    may_be_weighed_by_labels: bool = False  # afterwards, as in `losses * weights[labels]`

    @property
    def can_smooth(self) -> bool:
        return self.function not in DISTANCES


@dataclass
class LabelWatch:
    """Marks labels, and notes the losses that they reach, until it is closed."""

    calls: list[LossCall] = field(default_factory=list)
    follows_the_mix: bool = True
    _marked: list[Any] = field(default_factory=list)

    def marked(self, seen: Tensor, target: Target, entry: Any) -> Tensor:
        """Return `seen` for the step. A loss that it reaches is computed on `target`."""
        labels = _alias(seen)
        self.mark(labels, _Mark(self, target, entry))
        return labels

    def mark(self, tensor: Tensor, mark: "_Mark") -> None:
        tensor.__class__ = _marked_class(tensor.__class__)
        vars(tensor)["_mark"] = mark
        mark.owner = id(tensor)
        self._marked.append(tensor)

    def note_another_use(self) -> None:
        """The labels may shape the outputs, as in ArcFace. A loss then has to take those that the step sees."""
        self.follows_the_mix = False
        for call in self.calls:
            call.may_be_weighed_by_labels |= call.arguments.get("reduction") == "none"

    def close(self) -> None:
        while self._marked:
            tensor = self._marked.pop()
            tensor.__class__ = tensor.plain_class
            del vars(tensor)["_mark"]


@dataclass
class _Mark:
    watch: LabelWatch
    target: Target  # its labels count only while it has partners
    entry: Any
    owner: int = 0


class Labels(Tensor):
    plain_class: type = Tensor
    _mark: _Mark

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.l1_loss:
            kwargs = {"weight": _weight_of_l1_loss(), **kwargs}
        tensors = _tensors_in((*args, *kwargs.values()))
        with _unmarked(tensors):
            if func in LOSSES and _mark_of(args[1]):
                target = reach(args[1], args[0], func, kwargs)
                if target.partners is not None or (target.smoothing is not None and func not in DISTANCES):
                    return softened_loss(func, args[0], target, kwargs)
            result = func(*args, **kwargs)
            if func is Tensor.__setitem__ or (
                isinstance(result, Tensor | tuple | list) and type(result) is not torch.Size
            ):
                _hand_on(func, args, kwargs, tensors, result)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


@functools.cache
def _marked_class(kind: Any) -> type:
    """Labels may be of a subclass already, as torchvision's masks and MONAI's tensors are."""
    return Labels if kind is Tensor else type("Labels", (Labels, kind), {"plain_class": kind})


@contextmanager
def _unmarked(tensors: list[Any]) -> Iterator[None]:
    """Give labels their own class for the length of an operation."""
    classes = [(tensor, type(tensor)) for tensor in tensors if isinstance(tensor, Labels)]
    for tensor, kind in classes:
        tensor.__class__ = kind.plain_class
    try:
        yield
    finally:
        for tensor, kind in classes:
            tensor.__class__ = kind


def _mark_of(tensor: Tensor) -> _Mark | None:
    mark = vars(tensor).get("_mark")
    return mark if mark and mark.owner == id(tensor) else None  # some subclasses copy their attributes to a result


def reach(labels: Tensor, outputs: Tensor, function: Any = None, arguments: Any = None) -> Target:
    """Note that `labels` have reached a loss, and return what it is to be computed on."""
    if (mark := _mark_of(labels)) is None:
        return Target(labels)
    plain = _plain(labels)
    mark.watch.calls.append(LossCall(mark.entry, function, outputs, plain, arguments or {}))
    if mark.target.partners is not None and mark.watch.follows_the_mix:
        return mark.target
    return Target(plain, smoothing=mark.target.smoothing)


def _weight_of_l1_loss() -> Tensor | None:
    """torch leaves this argument out when it hands `l1_loss` to a subclass."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is F.l1_loss.__code__)
    return next((frame.f_locals["weight"] for frame in frames), None)


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def _plain(labels: Tensor) -> Tensor:
    with _unmarked([labels]):
        return _alias(labels)


def _hand_on(func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any) -> None:
    name = _name_of(func)
    if name == "_base" or name.endswith("_like") or name.startswith("new_"):
        return
    takes_only_a_form = name in _CASTS or name.endswith("_as")
    marks = list(filter(None, map(_mark_of, tensors)))
    meets_numbers = not takes_only_a_form and any(t.is_floating_point() and t.ndim and not _mark_of(t) for t in tensors)
    if meets_numbers and marks and func not in LOSSES and torch.is_grad_enabled():
        marks[0].watch.note_another_use()
    source = next(filter(_mark_of, tensors if name in _CHOOSING else tensors[:1]), None)
    if source is None:
        return
    mark, others = vars(source)["_mark"], tensors[1:]
    if name == "__setitem__" or (result is source and name.endswith("_")):
        mark.watch.follows_the_mix = False  # views of it have changed too
        return
    for part in result if isinstance(result, tuple | list) else [result]:
        if not isinstance(part, Tensor) or not part.ndim or _mark_of(part) or any(part is t for t in tensors):
            continue
        if part.is_floating_point() and meets_numbers:
            continue  # such as the labels' embedding
        target = Target(part, smoothing=mark.target.smoothing)
        if mark.target.partners is not None and args and args[0] is source and (takes_only_a_form or not others):
            target = _followed(mark.target, name, lambda x: func(x, *args[1:], **kwargs)) or target
        mark.watch.mark(part, _Mark(mark.watch, target, mark.entry))


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # a property


def _followed(target: Target, name: str, operation: Callable[[Any], Tensor]) -> Target | None:
    assert target.shares is not None
    if name in _REARRANGING:
        # `view` needs the layout of the labels that the step sees.
        shares = operation(torch.empty_like(target.labels, dtype=target.shares.dtype).copy_(target.shares))
    elif name in _CASTS | _ELEMENTWISE:
        shares = target.shares
    else:
        return None
    return Target(operation(target.labels), operation(target.partners), shares, target.smoothing)


def _tensors_in(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found
