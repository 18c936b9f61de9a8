# In the examples folder: bindlaunch sweep sweeps/learning_rate.yaml
command: train_ddp.py
hyperparameters:
  lr: [1e-2, 3e-2, 1e-1]
  width: [32, 128]
default_parameters:
  steps: 100
sweep:
  sort: loss
