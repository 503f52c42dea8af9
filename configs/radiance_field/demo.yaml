# A radiance field of a procedural scene, sized for two CPU cores. params.scene points it at a Blender-style folder.
job: jobs.radiance_field:RadianceField
train: {steps: 600, batch_size: 16, workers: 0}
optimizers:
  grid: {name: adam, lr: 0.1, eps: 1.0e-15, betas: [0.9, 0.99], schedule: {name: cosine}}
  mlp: {name: adam, lr: 0.01, betas: [0.9, 0.99], schedule: {name: cosine, warmup_steps: 20}}
validation: {every_steps: 200, batch_size: 4}
checkpoint: {every_steps: 200}
