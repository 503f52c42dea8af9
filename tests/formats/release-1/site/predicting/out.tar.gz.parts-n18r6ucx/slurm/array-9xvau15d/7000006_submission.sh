#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=1
#SBATCH --job-name=shards
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/tmp/launcher-example/predicting/out.tar.gz.parts-n18r6ucx/slurm/array-9xvau15d/%j_0_log.out
#SBATCH --requeue
#SBATCH --signal=USR2@180
#SBATCH --time=240

# setup
export GLOO_SOCKET_IFNAME=lo

# command
export SUBMITIT_EXECUTOR=slurm
/opt/example/bin/python -P -u -m submitit.core._submit /tmp/launcher-example/predicting/out.tar.gz.parts-n18r6ucx/slurm/array-9xvau15d
