defaults: [{model: mlp}, {data: spirals}, _self_]

seed: 7
trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  num_nodes: 1
  max_epochs: 30
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  enable_progress_bar: false
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}
  callbacks:
    - _target_: launcher.integrations.lightning.LauncherCallback
    - _target_: lightning.pytorch.callbacks.LearningRateMonitor
    - _target_: lightning.pytorch.callbacks.EarlyStopping
      monitor: val/acc
      mode: max
      min_delta: 0.5
      patience: 5
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: ${hydra:runtime.output_dir}/checkpoints
      filename: epoch_{epoch:03d}
      auto_insert_metric_name: false
      monitor: val/loss
      save_last: true
