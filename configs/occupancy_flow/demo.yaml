# A small STrajNet on simulated traffic, sized for two CPU cores. params.train and params.val point it at real data.
job: jobs.occupancy_flow:OccupancyFlow
params:
  # The challenge's 80 m and 8 s, in cells four times as large.
  task: >-
    grid_height_cells: 64 grid_width_cells: 64 sdc_y_in_grid: 48 sdc_x_in_grid: 32 pixels_per_meter: 0.8
    agent_points_per_side_length: 12 agent_points_per_side_width: 5
  simulated: {train: 512, val: 64}
  model: {name: strajnet_small}
  # The published weights leave flow behind in so short a run, and with cells this large.
  loss: {flow: 16.0, warp: 250.0}
train: {batch_size: 16, steps: 128, workers: 0, clip_grad_norm: 100.0}
optimizers:
  default:
    {name: adamw, lr: 0.006, betas: [0.9, 0.99], schedule: {name: one_cycle, pct_start: 0.15, cycle_momentum: true}}
validation: {every_steps: 64}
checkpoint: {every_steps: 64}
log: {every_steps: 8}
