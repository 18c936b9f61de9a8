format: 1
command: sh trial.sh
hyperparameters:
  x: [1, 2, 3]
default_parameters: {lr: 1e-3, amp: true, name: café}
sweep: {parallel: 1}
