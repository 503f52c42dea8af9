# A low-priority queue at a site that hands out GPUs by type, through --gres.
slurm:
  partition: scavenge
  qos: preemptible
  time: 2-00:00:00
  gpu_request: gres   # --gres=gpu:a100:N
  gpu_type: a100
  env:
    NCCL_SOCKET_IFNAME: ib0
  sbatch:
    mail-type: FAIL   # any sbatch option, by its long name
checkpoint:
  every_minutes: 5    # what a Session goes back to after a fault without a signal
