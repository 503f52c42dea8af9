job: job.py:Regression
train: {workers: 1}
optimizers:
  default: {name: adamw, lr: 1e-3, schedule: {name: constant}}
validation: {every_steps: 15}
callbacks: [{name: ema, decay: 0.9}, {name: "job.py:Diary"}]
