# One translation model, trained by a program that drives all its GPUs itself.
#   bindlaunch sweep translate.yaml --set SRC=fi --devices 2,3
#   bindlaunch submit translate.yaml --set SRC=fi --set GPUS=4 --set HOURS=48
variables:
  SRC: de
  TRG: en
  DATA: corpus
  MODEL_TYPE: transformer-align
  NUMBER: 1  # of the model in an ensemble, and its seed
  RIGHT_TO_LEFT: false
  VALID_FREQ: 10000
  SAVE_FREQ: "{VALID_FREQ}"
  PATIENCE: 10
  EXTRA: []
  GPUS: 1
  HOURS: 72
  WORK: work/{SRC}-{TRG}
  MODEL: "{WORK}/{DATA}.{MODEL_TYPE}.model{NUMBER}"
  ALIGNMENT:
    by: MODEL_TYPE
    transformer-align: "{WORK}/{DATA}.align"
    transformer: null
command: marian --type transformer {EXTRA}
default_parameters:
  train-sets: ["{WORK}/{DATA}.{SRC}", "{WORK}/{DATA}.{TRG}"]
  model: "{MODEL}.npz"
  log: "{MODEL}.log"
  seed: "{NUMBER}"
  guided-alignment: "{ALIGNMENT}"
  right-left: "{RIGHT_TO_LEFT}"
  valid-freq: "{VALID_FREQ}"
  save-freq: "{SAVE_FREQ}"
  early-stopping: "{PATIENCE}"
  optimizer-params: [0.9, 0.98, 1e-09]
  sync-sgd: true
device_parameters:
  P100: {-w: 13000, devices: "{device_ids}"}
  V100: {-w: 24000, devices: "{device_ids}"}
  other: {-w: 10000, devices: "{device_ids}"}
  none: {-w: 10000, cpu-threads: "{cores}"}
sweep:
  dir: "{WORK}/runs"
  booleans: flag
slurm:
  job-name: "{SRC}-{TRG}"
  gpus: "{GPUS}"
  time: "{HOURS}h"
