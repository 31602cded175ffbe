"""A run's page and its closing lines."""
