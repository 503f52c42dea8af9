job: net.py:Net
train: {batch_size: 10, steps: 9, clip_grad_norm: 0.5, seed: 3}
optimizers:
  default: {name: adamw, lr: 0.05, weight_decay: 0.1}
callbacks: [{name: "net.py:Total"}, {name: ema, decay: 0.9}]
checkpoint: {keep: 1, best: val/points/loss}
log: {every_steps: 2}
