# Fashion-MNIST on a small net, in under 4 minutes on 2 cores. Without data.path it is downloaded.
#   lightning-reg run fashion-mnist data.path=/usr/share/datasets/fashion-mnist
seed: 0
data: {name: fashion-mnist, download: true, val_fraction: 0.05, batch_size: 128}
model: {name: small_resnet, widths: [32, 64, 128], mirror: true}
optimizer: {name: muon, lr: 8.0e-3}
regularize:
  weight_decay: 0.1
  crop: {padding: 1}
  flip: {p: 0.5}
  erasing: {p: 0.25, value: random}
  label_smoothing: {epsilon: 0.1}
  ema: {decay: 0.999}
  early_stopping: {monitor: val_loss_calibrated, patience: 10}
length: {epochs: 12}
