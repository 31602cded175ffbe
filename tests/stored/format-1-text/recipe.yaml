seed: 0
data:
  kind: text
  batch_size: 64
  path: data
model:
  name: text_net
  width: 4
  filters: 4
  bf16: false
optimizer:
  lr: 0.004
regularize:
  weight_decay: 0.1
  span_masking:
    p: 0.1
    mean_length: 1.5
  dropout:
    rate: 0.5
  label_smoothing:
    epsilon: 0.1
  ema:
    decay: 0.999
  early_stopping:
    monitor: val_loss_calibrated
    patience: 10
  sam: {}
length:
  epochs: 20
  min_steps: 600
short_runs:
  span_masking: 8
  dropout: 8
trainer:
  max_epochs: 3
