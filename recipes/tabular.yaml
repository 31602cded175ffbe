# Your own table, for classification or regression.
#   lightning-reg run tabular data.path=table.csv data.target=COLUMN
seed: 0
data: {kind: tabular, batch_size: 128}
model: {name: table_net}
optimizer: {lr: 2.0e-3}
regularize:
  weight_decay: 0.1
  dropout: {rate: 0.1}
  penalty: {l1: 2.0e-5}
  ema: {decay: 0.999}
  early_stopping: {patience: 10}
length: {epochs: 20, min_steps: 800}
