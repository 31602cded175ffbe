seed: 0
data:
  kind: corpus
  context: 8
  batch_size: 32
  val_fraction: 0.05
  test_fraction: 0.05
  vocab_size: 260
  path: data
model:
  name: transformer
  tied: true
  num_experts: 2
  width: 4
  depth: 1
  heads: 1
  bf16: false
optimizer:
  lr: 0.003
regularize:
  weight_decay: 0.1
  dropout:
    rate: 0.1
  label_smoothing:
    epsilon: 0.05
  ema:
    decay: 0.999
  early_stopping:
    patience: 5
length:
  epochs: 15
  min_steps: 500
trainer:
  gradient_clip_val: 1.0
  max_epochs: 3
