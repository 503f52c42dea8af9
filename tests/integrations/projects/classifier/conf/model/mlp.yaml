_target_: src.module.Classifier
width: 32
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.1
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  patience: 0
