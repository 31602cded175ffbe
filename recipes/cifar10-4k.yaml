# CIFAR-10 from 400 images a class, in 5 minutes on 2 cores. Without data.path it is downloaded.
#   lightning-reg run cifar10-4k data.path=cifar10/
seed: 0
data: {name: cifar10, download: true, per_class: 400, val_fraction: 0.05, batch_size: 128}
model: {name: small_resnet, widths: [64, 96, 128], mirror: true}
optimizer: {name: muon, lr: 1.2e-2}
regularize:
  weight_decay: 0.4
  crop: {padding: 3, padding_mode: reflect}
  flip: {p: 0.5}
  rand_augment: {num_ops: 2, magnitude: 12}
  mix: {mixup_alpha: 0.2, cutmix_alpha: 1.0, p: 0.25}
  progressive_resizing: {scales: [0.625, 0.75, 0.75], until: 0.6}
  dropout: {rate: 0.25}
  ema: {decay: 0.999}
  early_stopping: {monitor: val_loss_calibrated, patience: 25}
length: {epochs: 15, min_steps: 4500}
