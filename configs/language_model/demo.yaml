# A model of bytes, on the language reference that Python ships. params.train and params.val name other text.
job: jobs.language_model:LanguageModel
train: {batch_size: 32, steps: 1000, clip_grad_norm: 1.0}
optimizers:
  default: {name: adamw, lr: 4e-3, weight_decay: 0.1, schedule: {name: cosine, warmup_steps: 50}}
validation: {every_steps: 250}
