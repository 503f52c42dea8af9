job: extras.py:Line
train: {batch_size: 4, steps: 8}
optimizers:
  default: {name: sgd, lr: 0.1, schedule: {name: constant}}
log: {every_steps: 1}
