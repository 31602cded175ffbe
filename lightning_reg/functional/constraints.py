"""Proximal steps and projections. Each works in place, on plain and on sharded tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F


def soft_threshold_(weight: Tensor, threshold: float | Tensor) -> None:
    """Shrink each value by `threshold` and stop at zero: the proximal step of an L1 penalty."""
    weight.sub_(weight.clamp(-threshold, threshold))  # type: ignore[arg-type]


def shrink_to_(weight: Tensor, norm: Tensor, radius: float, applied: float | Tensor = 1.0) -> None:
    """Scale `weight` down to `radius` where its `norm` is larger. `applied=0` leaves it alone."""
    scale = (radius / norm).clamp_(max=1)
    weight.mul_(scale * applied + (1 - applied) if isinstance(applied, Tensor) else scale)


def top_singular(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest singular value and its left vector, exactly, from the smaller Gram matrix."""
    wide = matrix.shape[0] <= matrix.shape[1]
    gram = matrix @ matrix.T if wide else matrix.T @ matrix
    gram = gram.nan_to_num()  # eigh raises on a diverged run, and has an MPS kernel only in the newest torch
    values, vectors = (part.to(gram.device) for part in torch.linalg.eigh(gram.cpu() if gram.is_mps else gram))
    left = vectors[:, -1] if wide else F.normalize(matrix @ vectors[:, -1], dim=0)
    return values[-1].clamp(min=0).sqrt(), left.clone()


def power_iteration_(matrix: Tensor, left: Tensor, iterations: int) -> Tensor:
    """Move `left` towards the top left singular vector, and return the estimate of the singular value."""
    stretched = left
    for _ in range(iterations):
        right = stretched @ matrix
        stretched = matrix @ right.div_(torch.linalg.vector_norm(right).clamp_(min=1e-12))
    value = torch.linalg.vector_norm(stretched)
    torch.where(value > 0, stretched / value, left, out=left)  # a zero matrix must not erase it
    return value
