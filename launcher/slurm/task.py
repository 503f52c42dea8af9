"""`python -m launcher.slurm.task PROGRAM` is what srun starts: the keeper of one rank."""

import sys

from launcher.supervisor import hold_signals

hold_signals()

from launcher.slurm.environment import task_place  # noqa: E402
from launcher.supervisor.program import Program  # noqa: E402
from launcher.supervisor.script_keeper import keeper_for  # noqa: E402

sys.exit(keeper_for(Program.from_argument(sys.argv[1]), task_place())())
