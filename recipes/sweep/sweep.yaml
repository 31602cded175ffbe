# A W&B sweep over the digits recipe. In this folder:
#   wandb sweep --project demo sweep.yaml
# and then the `wandb agent` command that it prints.
program: train.py
method: bayes
run_cap: 20
metric: {name: val_loss, goal: minimize}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 1.0e-3, max: 3.0e-2}
  regularize.label_smoothing.epsilon: {values: [0.0, 0.05, 0.1, 0.2]}
  regularize.crop: {values: [null, {padding: 1}, {padding: 2}]}
