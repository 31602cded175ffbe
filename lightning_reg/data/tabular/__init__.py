"""Tables: reading cells as numbers, dates and categories, and the DataModule."""
