format: 2
variables: {TAG: a}
command: sh curve.sh
hyperparameters:
  x: {min: 1, max: 40}
  model, opt.batch: [[small, 64], [large, 8]]
  amp: [true, false]
exclude: [{model: large, amp: false}]
default_parameters: {out: "runs/{TAG}/{model}"}
env: {NAME: "{TAG}-{x}", MODE: plain}
sweep: {search-type: bayes, trials: 3, goal: loss=min, parallel: 1}
