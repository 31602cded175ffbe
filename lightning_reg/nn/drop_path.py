"""Dropping one of several parallel branches, for some samples. timm's layer does just that."""

from timm.layers import DropPath

__all__ = ["DropPath"]
