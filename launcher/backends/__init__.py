"""Where ranks run: under SLURM or as local processes, both below the same supervisor. Nothing here imports torch."""
