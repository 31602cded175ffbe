# All of CIFAR-10. Without data.path it is downloaded.
#   lightning-reg run cifar10 data.path=cifar10/
extends: cifar10-4k
data: {per_class: null, batch_size: 128}
model: {widths: [64, 192, 320]}
regularize:
  weight_decay: 0.1
  rand_augment: {magnitude: 9}
  progressive_resizing: null
length: {epochs: 60, min_steps: 1}
