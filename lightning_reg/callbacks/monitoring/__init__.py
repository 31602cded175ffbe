"""Measuring the gap between training and validation."""
