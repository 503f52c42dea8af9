job: net.py:Net
train: {batch_size: 20, micro_batch_size: 4, steps: 10, clip_grad_norm: 0.5, seed: 3}
optimizers:
  default: {name: adamw, lr: 0.05, weight_decay: 0.1}
callbacks: [{name: "net.py:Shrink", rate: 0.01}]
checkpoint: {keep: 1}
log: {every_steps: 3}
