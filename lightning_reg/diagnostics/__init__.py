"""Measuring a model: calibration, uncertainty, capacity and advice."""
