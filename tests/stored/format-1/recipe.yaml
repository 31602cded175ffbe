seed: 0
data:
  kind: tabular
  batch_size: 128
  path: t.csv
  target: kind
  drop: y
model:
  name: linear
optimizer:
  lr: 0.1
regularize:
  weight_decay: 0.1
  penalty:
    l1: 2.0e-05
  ema:
    decay: 0.999
  early_stopping:
    patience: 10
  swa:
    start: 3
  spectral_norm:
    radius: 5
  label_smoothing: {}
length:
  epochs: 20
  min_steps: 800
trainer:
  max_epochs: 6
