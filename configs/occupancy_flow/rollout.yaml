# Rollout on the challenge's task. Add params.train=PATH and params.val=PATH, both of Waymo's record files.
job: jobs.occupancy_flow:OccupancyFlow
params:
  model:
    name: rollout
    vehicles: 48
    futures: 8
    lane_points: 1024
    context_width: 256
    driver_width: 128
    refiner_width: 64
    refiner_stride: 2
  augment: {other_start: 0.3, turn_degrees: 10, shift_meters: 5}
  # Cells are a quarter as wide as the demo's, so the same error in flow is four times as many of them.
  loss: {flow: 2.5, warp: 0.0, auxiliary: 8.0}
train: {batch_size: 64, micro_batch_size: 8, epochs: 10, workers: 4, clip_grad_norm: 100.0}
optimizers:
  default: {name: adamw, lr: 1.0e-3, betas: [0.9, 0.98], schedule: {name: one_cycle, pct_start: 0.1}}
checkpoint: {every_steps: 1000}
