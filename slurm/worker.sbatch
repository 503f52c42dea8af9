#!/bin/bash
# Your own sbatch script, with no supervisor: the run still saves and requeues itself, but a crash ends it.
#
#   sbatch slurm/worker.sbatch "$(python -m launcher create my.yaml)"
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=5
#SBATCH --time=04:00:00
#SBATCH --signal=USR2@180
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=1
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit python -u -m launcher worker "$1"
