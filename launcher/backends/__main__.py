import runpy

runpy.run_module("launcher.slurm", run_name="__main__")
