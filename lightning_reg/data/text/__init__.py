"""Text: tokenizers, labelled text, and running text."""
