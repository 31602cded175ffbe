"""Resuming a run as if it had never stopped."""
