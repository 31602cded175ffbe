seed: 0
data:
  kind: tabular
  batch_size: 128
  target: kind
  path: data.xlsx
model:
  name: table_net
  widths:
  - 4
optimizer:
  lr: 0.002
regularize:
  weight_decay: 0.1
  dropout:
    rate: 0.1
  penalty:
    l1: 2.0e-05
  ema:
    decay: 0.999
  early_stopping:
    patience: 10
length:
  epochs: 20
  min_steps: 800
trainer:
  max_epochs: 3
