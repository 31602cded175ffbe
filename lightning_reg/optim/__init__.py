"""Building optimizers, and reading the size of their steps."""
