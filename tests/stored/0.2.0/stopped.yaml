command: sh curve.sh
hyperparameters: {x: [2, 50]}
default_parameters: {out: "runs/{x}"}
sweep: {early-stop: 2, goal: loss=min, parallel: 1}
