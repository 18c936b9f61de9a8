# One run of a program that drives all its GPUs itself, with settings that depend on their model.
command: marian --type transformer
default_parameters:
  optimizer-params: [0.9, 0.98, 1e-09]
  sync-sgd: true
device_parameters:
  P100: {-w: 13000, devices: "{device_ids}"}
  V100: {-w: 24000, devices: "{device_ids}"}
  other: {-w: 10000, devices: "{device_ids}"}
  none: {-w: 10000, cpu-threads: "{cores}"}
slurm:
  time: 72h
