"""Layers, and operations on any `nn.Module`."""
