# Your own photographs, on a pretrained timm model, which is downloaded.
#   lightning-reg run fine-tune data.path=photos/
#   lightning-reg run fine-tune data.path=photos/ model.name=resnet18.a1_in1k optimizer.backbone_lr_share=0.1
seed: 0
data: {image_size: 224, batch_size: 32}
model: {name: vit_tiny_patch16_224.augreg_in21k_ft_in1k, pretrained: true}
optimizer: {lr: 2.0e-3, backbone_lr_share: 0.01, warmup: 0.1}
regularize:
  weight_decay: 0.1
  resized_crop: {scale: [0.35, 1.0]}
  flip: {p: 0.5}
  rand_augment: {num_ops: 2, magnitude: 7, interpolation: bilinear}
  label_smoothing: {epsilon: 0.1}
  ema: {decay: 0.999}
  early_stopping: {monitor: val_loss_calibrated, patience: 10}
length: {epochs: 8, min_steps: 80}
