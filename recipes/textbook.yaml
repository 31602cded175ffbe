# The classic values, to compare with. Its decay is an SGD figure, and does next to nothing under AdamW.
#   lightning-reg run textbook data.path=photos/
seed: 0
data: {image_size: 48, batch_size: 64}
model: {name: small_net}
optimizer: {lr: 1.0e-3}
regularize:
  weight_decay: 1.0e-4
  crop: {padding: 4}
  flip: {p: 0.5}
  rand_augment: {num_ops: 2, magnitude: 9}
  dropout: {rate: 0.2}
  label_smoothing: {epsilon: 0.1}
  ema: {decay: 0.999}
  early_stopping: {patience: 5}
length: {epochs: 40, min_steps: 1000}
