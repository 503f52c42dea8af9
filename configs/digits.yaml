# The job of docs/jobs.md. It trains in seconds on a CPU.
job: jobs.digits:Digits
train: {batch_size: 64, epochs: 3}
optimizers:
  default: {name: adamw, lr: 1e-2}
