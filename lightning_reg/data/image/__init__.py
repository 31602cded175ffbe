"""Images: decoding, sources, and the DataModule."""
