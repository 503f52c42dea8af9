extends: base.yaml
params: {samples: 8}
train:
  batch_size: 4
  micro_batch_size: 2
  epochs: 3
  steps: 6
  seed: 1
  workers: 0
  device: cpu
  precision: fp32
  tf32: false
  compile: false
  deterministic: true
  unused_parameters: true
  clip_grad_norm: 1.0
  init_from: null
optimizers:
  weight: {name: adamw, lr: 0.1, weight_decay: 0.01, schedule: {name: cosine, interval: step, warmup_steps: 1}}
  bias:
    name: sgd
    lr: 0.1
    schedule: {name: torch.optim.lr_scheduler.ReduceLROnPlateau, interval: epoch, monitor: val/points/loss}
validation: {every_steps: 4, every_epochs: 1, batch_size: 3, only: false}
checkpoint: {every_steps: 2, every_epochs: 1, every_minutes: 5, keep: 2, best: val/points/loss, best_mode: min}
log: {every_steps: 1, every_epochs: 1, trace_steps: null}
callbacks:
  - {name: ema, decay: 0.9}
  - {name: early_stopping, metric: val/points/loss, mode: min, patience: 9, min_delta: 0.0}
  - {name: "line.py:Witness", last_step: 4}
recovery: {hang_timeout: 10m, max_failures: 2, max_nonfinite_steps: 3}
scaling: {tuned_for_ranks: 1, enabled: false, lr: sqrt}
resources: {local: false, nodes: 1, gpus: null, procs: null}
slurm:
  partition: short
  account: physics
  qos: normal
  constraint: fast
  time: 1h
  warning_seconds: 120
  cpus_per_task: 3
  mem: 2G
  gpu_request: gres
  gpu_type: a100
  max_parallel: 2
  setup: [module load cuda]
  env: {NCCL_DEBUG: WARN}
  python: python3
  sbatch: {mail-type: END}
  srun: {cpu-bind: none}
