# The ranks run in a container that has launcher and the job's libraries installed.
# The supervisor stays outside, on the Python that submitted, because it calls srun and scontrol.
slurm:
  partition: gpu
  gpu_request: gpus-per-task
  setup:
    - module load apptainer
  python: apptainer exec --nv "$HOME/images/train.sif" python   # a shell command line
  srun:
    cpu-bind: none    # any srun option, by its long name
  sbatch:
    exclusive: true   # an option without a value
    job-name: null    # removes a directive that launcher would add
