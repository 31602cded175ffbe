seed: 0
data:
  kind: audio
  batch_size: 8
  duration: 0.5
  n_mels: 8
  path: data
model:
  name: audio_net
  width: 2
  depth: 1
  bf16: false
optimizer:
  lr: 0.004
regularize:
  weight_decay: 0.1
  pitch_shift:
    semitones:
    - -2
    - 2
    p: 0.25
  time_stretch:
    rate:
    - 0.8
    - 1.25
    p: 0.25
  noise:
    snr_db:
    - 10
    - 40
    p: 0.5
  equalizer:
    std: 0.3
  spec_augment:
    freq_width: 6
    time_share: 0.15
    time_warp: 5
  mix:
    mixup_alpha: 0.2
    cutmix_alpha: 0
  label_smoothing:
    epsilon: 0.1
  ema:
    decay: 0.999
  early_stopping:
    monitor: val_loss_calibrated
    patience: 15
length:
  epochs: 30
  min_steps: 1000
short_runs:
  pitch_shift: 20
  time_stretch: 20
  noise: 20
  equalizer: 20
  spec_augment: 20
  mix: 20
trainer:
  max_epochs: 3
