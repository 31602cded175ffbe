"""The maths of each method as plain functions on tensors."""
