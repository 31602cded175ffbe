"""A sequence of transforms."""

from collections.abc import Callable
from typing import Any, overload

from torch import Tensor

from lightning_reg.augment.base import Transform
from lightning_reg.augment.crops import RandomCrop, RandomHorizontalFlip, RandomResizedCrop
from lightning_reg.augment.mixing import CutMix, MixUp, RandomMix
from lightning_reg.augment.normalize import Normalize
from lightning_reg.core.arguments import checked

# Matched by exact type: a subclass may do something else, which a fused pass would leave out.
_CROPS = (RandomCrop, RandomResizedCrop)
_MIXERS = (RandomMix, MixUp, CutMix)


class Compose:
    """Apply transforms, or any other callables on a batch, in order.

    `compose(x)` returns images. `compose(x, y)` returns `(x, y)`, and hands `y` to the mixing transforms.
    A crop and the flip after it run as one pass, and so do `Normalize` and the mixing after it.
    """

    @checked
    def __init__(self, transforms: list[Callable[..., Any]]) -> None:
        self.transforms = transforms

    @overload
    def __call__(self, x: Any) -> Any: ...
    @overload
    def __call__(self, x: Any, y: Tensor) -> tuple[Any, Tensor]: ...
    def __call__(self, x: Any, y: Tensor | None = None) -> Any:
        pending = self.transforms[::-1]
        while pending:
            transform = pending.pop()
            if isinstance(transform, Transform) and transform.is_skipped():
                continue
            following = type(pending[-1]) if pending else None
            if type(transform) in _CROPS and following is RandomHorizontalFlip:
                x = transform(x, flip=pending.pop())
            elif type(transform) is Normalize and following in _MIXERS and y is not None:
                x, y = pending.pop()(x, y, normalize=transform)
            elif getattr(transform, "stage", None) == "mix":
                if y is None:
                    raise TypeError(f"{type(transform).__name__} needs labels: call compose(x, y).")
                x, y = transform(x, y)
            elif isinstance(transform, Compose) and y is not None:
                x, y = transform(x, y)
            else:
                x = transform(x)
        return x if y is None else (x, y)

    def __repr__(self) -> str:
        return "Compose([\n" + "".join(f"    {transform!r},\n" for transform in self.transforms) + "])"
