job: job.py:Regression
train: {epochs: 3}
optimizers:
  default: {name: adamw, lr: 0.03125, schedule: {name: exponential, gamma: 0.9}}
callbacks: [{name: "job.py:Observer"}]
