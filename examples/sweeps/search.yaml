command: train_ddp.py
hyperparameters:
  lr: {min: 1e-4, max: 1e-1, log: true}
  width: [32, 64, 128]
sweep:
  search-type: bayes
  trials: 40
  goal: loss=min
