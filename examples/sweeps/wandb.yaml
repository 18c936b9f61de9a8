# A sweep in W&B's format.
program: train.py
method: bayes
run_cap: 30
metric: {name: loss, goal: minimize}
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-1}
  width: {values: [32, 64, 128]}
early_terminate: {type: hyperband, min_iter: 3}
