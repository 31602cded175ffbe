"""LightningModules for classification, regression and language modelling. Import them from `lightning_reg`."""
