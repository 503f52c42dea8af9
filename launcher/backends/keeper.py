"""`python -m launcher.backends.keeper MODULE [ARG ...]`, by which a running supervisor restarts a rank."""

import os
import sys

from launcher.supervisor import hold_signals

hold_signals()

from launcher.runs import protocol  # noqa: E402
from launcher.slurm.environment import node_name, task_rank  # noqa: E402
from launcher.supervisor.keeper import Keeper  # noqa: E402
from launcher.supervisor.program import python_module  # noqa: E402

rank = int(os.environ[protocol.RANK]) if protocol.RANK in os.environ else task_rank()
sys.exit(Keeper(python_module(*sys.argv[1:]), rank, node_name())())
