"""Tables, for the tabular and the text DataModule: reading them, and telling what their cells hold."""
