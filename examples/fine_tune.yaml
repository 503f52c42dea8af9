job: fine_tune.py:FineTune
train: {batch_size: 4, epochs: 3}
optimizers:
  default: {name: adamw, lr: 1e-3}
