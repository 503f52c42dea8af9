"""`python -m launcher.slurm.task PROGRAM` is what srun starts: the keeper of one rank."""

import sys

from launcher.supervisor import hold_signals

hold_signals()

from launcher.slurm.environment import node_name, task_rank  # noqa: E402
from launcher.supervisor.keeper import Keeper  # noqa: E402
from launcher.supervisor.program import Program  # noqa: E402

sys.exit(Keeper(Program.from_argument(sys.argv[1]), task_rank(), node_name())())
