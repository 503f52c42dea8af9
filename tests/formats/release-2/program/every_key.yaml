job: parts.py:Pair
params: {weight: 1.0}
train:
  batch_size: 4
  steps: 4
  order: weighted
  drop_last: false
  parallel: ddp
  shard_over: null
  checkpoint_activations: true
  even_shards: false
  init_skip: []
optimizers:
  first: {lr: 0.1, schedule: {name: wsd, warmup_steps: 1, decay_steps: 2, decay: sqrt, min_lr: 0.01}}
  second: {name: sgd, lr: 0.1, schedule: {name: constant}}
validation: {every_steps: 2, trial_batches: 1}
checkpoint: {every_steps: 1, keep: 4, best: val/points/loss, whole: true}
loggers: [{name: "parts.py:Diary", title: told}]
notify: {mail: me@example.org, command: 'echo "$LAUNCHER_NOTICE_STATE $LAUNCHER_NOTICE_TEXT" > "$LAUNCHER_NOTICE_RUN/notice"'}
recovery: {survivors_save: true, checkpoints: true}
slurm: {min_time: 30m}
