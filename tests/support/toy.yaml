# Four steps an epoch. The 13 samples of a step do not divide evenly over two or three ranks.
job: toy.py:Toy
params: {samples: 55}
train: {batch_size: 13, micro_batch_size: 7, steps: 12, clip_grad_norm: 1.0}
optimizers:
  body: {name: adamw, lr: 1e-2}
  head: {name: sgd, lr: 1e-2, momentum: 0.9, schedule: {name: multi_step, milestones: [6], warmup_steps: 3}}
callbacks: [{name: ema, decay: 0.9}]
log: {every_steps: 3}
