seed: 0
data:
  image_size: 8
  batch_size: 8
  path: data
model:
  name: small_net
  widths:
  - 4
  bf16: false
optimizer:
  lr: 0.004
regularize:
  weight_decay: 0.3
  crop:
    padding: 4
    padding_mode: reflect
  flip:
    p: 0.5
  rand_augment:
    num_ops: 2
    magnitude: 9
  mix:
    mixup_alpha: 0.2
    cutmix_alpha: 1.0
    p: 0.25
  label_smoothing:
    epsilon: 0.1
  ema:
    decay: 0.999
  early_stopping:
    monitor: val_loss_calibrated
    patience: 15
length:
  epochs: 40
  min_steps: 1000
short_runs:
  crop: 15
  flip: 15
  rand_augment: 80
  mix: 80
trainer:
  max_epochs: 3
