from launcher.slurm.arrays import run_group as _run_group

__all__ = ["_run_group"]
