# Rollout on the demo's grid, in a few minutes of one CPU core. It trains on simulated traffic unless params.train and
# params.val point it at Waymo's record files.
job: jobs.occupancy_flow:OccupancyFlow
params:
  task: >-
    grid_height_cells: 64 grid_width_cells: 64 sdc_y_in_grid: 48 sdc_x_in_grid: 32 pixels_per_meter: 0.8
    agent_points_per_side_length: 12 agent_points_per_side_width: 5
  simulated: {train: 512, val: 64}
  model: {name: rollout}
  augment: {flip: 0.5, other_start: 0.6, turn_degrees: 10, shift_meters: 5}
  loss: {flow: 10.0, warp: 0.0, auxiliary: 8.0}
train: {batch_size: 8, steps: 800, workers: 0, clip_grad_norm: 100.0}
optimizers:
  default:
    name: adamw
    lr: 0.005
    betas: [0.9, 0.98]
    weight_decay: 0.05
    schedule: {name: one_cycle, pct_start: 0.1, anneal_strategy: linear}
validation: {every_steps: 800}
checkpoint: {every_steps: 200}
log: {every_steps: 50}
