# Your own labelled text, learnt from scratch.
#   lightning-reg run text data.path=train.csv data.text=text data.target=label
seed: 0
data: {kind: text, batch_size: 64}
model: {name: text_net}
optimizer: {lr: 4.0e-3}
regularize:
  weight_decay: 0.1
  span_masking: {p: 0.1, mean_length: 1.5}
  dropout: {rate: 0.5}
  label_smoothing: {epsilon: 0.1}
  ema: {decay: 0.999}
  early_stopping: {monitor: val_loss_calibrated, patience: 10}
length: {epochs: 20, min_steps: 600}
short_runs: {span_masking: 8, dropout: 8}
