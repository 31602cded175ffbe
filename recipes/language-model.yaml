# A small Transformer that learns to continue a text file.
#   lightning-reg run language-model data.path=book.txt
seed: 0
data: {kind: corpus, context: 64, batch_size: 32, val_fraction: 0.05, test_fraction: 0.05}
model: {name: transformer, tied: true, num_experts: 0}
optimizer: {lr: 3.0e-3}
regularize:
  weight_decay: 0.1
  dropout: {rate: 0.1}
  label_smoothing: {epsilon: 0.05}
  ema: {decay: 0.999}
  early_stopping: {patience: 5}
length: {epochs: 15, min_steps: 500}
trainer: {gradient_clip_val: 1.0}
