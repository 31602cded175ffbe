"""Audio: decoding, spectrograms, and the DataModule."""
