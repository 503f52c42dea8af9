# STrajNet at its published size, on the challenge's task. Add params.train=PATH and params.val=PATH.
job: jobs.occupancy_flow:OccupancyFlow
train: {batch_size: 64, micro_batch_size: 8, epochs: 10, workers: 4}
optimizers:
  default: {name: adamw, lr: 1.0e-4, schedule: {name: one_cycle, pct_start: 0.15}}
checkpoint: {every_steps: 1000}
