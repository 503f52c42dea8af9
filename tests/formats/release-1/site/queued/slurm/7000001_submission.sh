#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=1
#SBATCH --job-name=queued
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/tmp/launcher-example/queued/slurm/%j_0_log.out
#SBATCH --requeue
#SBATCH --signal=USR2@180
#SBATCH --time=240

# setup
export GLOO_SOCKET_IFNAME=lo

# command
export SUBMITIT_EXECUTOR=slurm
exec /opt/example/bin/python -P -m launcher.backends -u -m submitit.core._submit /tmp/launcher-example/queued/slurm
