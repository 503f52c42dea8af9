"""`python -m launcher.slurm.task PROGRAM` is what srun starts: the keeper of one rank."""

import os
import sys
from pathlib import Path

from launcher.supervisor import hold_signals

hold_signals()

from launcher.runs import protocol  # noqa: E402
from launcher.runs.directory import Run  # noqa: E402
from launcher.slurm.compile_cache import use_the_runs_cache  # noqa: E402
from launcher.slurm.environment import node_allocation, take_share, task_place  # noqa: E402
from launcher.supervisor.program import Program  # noqa: E402
from launcher.supervisor.sampling import Allocated  # noqa: E402
from launcher.supervisor.script_keeper import keep  # noqa: E402

take_share()
place = task_place()
use_the_runs_cache(Run(Path(os.environ[protocol.RUN])), place.node_rank)
sys.exit(keep(Program.from_argument(sys.argv[1]), place, Allocated(*node_allocation())))
