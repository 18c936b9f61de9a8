x-common: &common {steps: 010, betas: [0.9, 0.98], -w: no, skip: null, shift: -1e-3}
command: [python, train.py, "a b"]
hyperparameters:
  lr: {min: 1e-5, max: 1e-2, log: true}
  width: {min: 16, max: 64, step: 16}
  fp16: [true, false]
default_parameters: {<<: *common, out: "runs/{trial_id}"}
device_parameters:
  A100: {batch: 64}
  other: {batch: 8}
  none: {batch: 1}
launch: {timeout: 1h, hang-timeout: 10m, grace: 5, ulimit: [core=0], no_hyperthreads: true}
sweep: {search-type: random, trials: 4, seed: 1, retries: 1}
slurm: {time: 2h, gpus: 1, partition: gpu, modules: [pytorch/2.5]}
