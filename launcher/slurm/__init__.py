"""All that knows SLURM or submitit."""
