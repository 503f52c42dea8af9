# A starting point. Copy it to ~/.config/launcher/clusters/mine.yaml, edit it, and export LAUNCHER_CLUSTER=mine.
slurm:
  partition: gpu
  # account: my-lab
  time: 12:00:00      # of each allocation. Shorter ones often start sooner, and a requeue loses nothing
  mem: 256G           # per node
  # setup:            # shell lines that run before the ranks start
  #   - module load cuda/12.8
train:
  workers: 4          # per rank. Each rank then asks for five CPUs
