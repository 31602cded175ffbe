# ResNet-50 on ImageNet, for 8 GPUs. It has not been run at full scale.
#   lightning-reg run imagenet data.path=imagenet/train data.test_path=imagenet/val trainer.devices=8
seed: 0
data: {image_size: 224, batch_size: 128, val_fraction: 0.01, cache_gb: 0}
model: {name: resnet50}
optimizer: {lr: 2.0e-3, warmup: 0.03}
regularize:
  weight_decay: 0.05
  resized_crop: {scale: [0.08, 1.0]}
  flip: {p: 0.5}
  trivial_augment: {interpolation: bilinear}
  erasing: {p: 0.1, value: random}
  mix: {mixup_alpha: 0.2, cutmix_alpha: 1.0}
  label_smoothing: {epsilon: 0.1}
  stochastic_depth: {rate: 0.05}
  ema: {decay: 0.9998}
  early_stopping: {monitor: val_loss_calibrated, patience: 50}
trainer: {max_epochs: 300, devices: auto}
