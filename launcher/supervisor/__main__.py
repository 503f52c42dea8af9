"""`python -m launcher.supervisor PROGRAM` is the keeper of one rank of a local run."""

import os
import socket
import sys

from launcher.supervisor import hold_signals

hold_signals()

from launcher.runs import protocol  # noqa: E402
from launcher.supervisor.program import Program  # noqa: E402
from launcher.supervisor.sampling import Allocated  # noqa: E402
from launcher.supervisor.script_keeper import keep  # noqa: E402
from launcher.supervisor.script_start import Place  # noqa: E402

rank = int(os.environ[protocol.RANK])
place, allocated = Place(rank, rank, 0, socket.gethostname()), Allocated(cpus=len(os.sched_getaffinity(0)))
sys.exit(keep(Program.from_argument(sys.argv[1]), place, allocated))
