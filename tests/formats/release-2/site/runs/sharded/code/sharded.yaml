job: net.py:Net
train: {batch_size: 10, steps: 9, parallel: fsdp}
optimizers:
  default: {name: adamw, lr: 0.05}
checkpoint: {keep: 1}
log: {every_steps: 2}
