# Your own table, for classification or regression.
#   lightning-reg run tabular data.path=table.csv data.target=COLUMN
seed: 0
data: {kind: tabular, batch_size: 128}
model: {name: table_net}
optimizer: {lr: 2.0e-3}
regularize:
  weight_decay: 0.1
  dropout: {rate: 0.3}
  ema: {decay: 0.999}
  early_stopping: {patience: 15}
length: {epochs: 40, min_steps: 800}
