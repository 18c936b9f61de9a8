command: [sh, curve.sh, "${args}"]
method: grid
metric: {name: loss}
parameters:
  x: {distribution: q_uniform, min: 1, max: 3, q: 1}
