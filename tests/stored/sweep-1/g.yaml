format: 1
command: sh trial.sh
hyperparameters:
  x: [1, 2]
