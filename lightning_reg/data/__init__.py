"""DataModules for images, audio, text and tables. Import them from `lightning_reg`."""
