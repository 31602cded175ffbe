# scikit-learn's 8×8 digits. It needs no network, account or GPU.
#   lightning-reg run digits
seed: 0
data: {name: digits, image_size: 16, batch_size: 64, test_fraction: 0.2}
model: {name: small_net, widths: [32, 64]}
optimizer: {lr: 1.0e-2}
regularize:
  weight_decay: 0.1
  crop: {padding: 1}
  rand_augment: {num_ops: 1, magnitude: 7, interpolation: bilinear}
  label_smoothing: {epsilon: 0.1}
  ema: {decay: 0.999}
  early_stopping: {patience: 10}
length: {epochs: 30}
