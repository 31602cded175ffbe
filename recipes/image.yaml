# Your own images, in a folder for each class, trained from scratch.
#   lightning-reg run image data.path=photos/
seed: 0
data: {image_size: 48, batch_size: 64}
model: {name: small_net}
optimizer: {lr: 4.0e-3}
regularize:
  weight_decay: 0.3
  crop: {padding: 4, padding_mode: reflect}
  flip: {p: 0.5}
  rand_augment: {num_ops: 2, magnitude: 9}
  mix: {mixup_alpha: 0.2, cutmix_alpha: 1.0, p: 0.25}
  label_smoothing: {epsilon: 0.1}
  ema: {decay: 0.999}
  early_stopping: {monitor: val_loss_calibrated, patience: 15}
length: {epochs: 40, min_steps: 1000}
short_runs: {crop: 15, flip: 15, rand_augment: 80, mix: 80}
