"""`python -m launcher.supervisor PROGRAM` is the keeper of one rank of a local run."""

import os
import socket
import sys

from launcher.supervisor import hold_signals

hold_signals()

from launcher.runs import protocol  # noqa: E402
from launcher.supervisor.keeper import Keeper  # noqa: E402
from launcher.supervisor.program import Program  # noqa: E402

sys.exit(Keeper(Program.from_argument(sys.argv[1]), int(os.environ[protocol.RANK]), socket.gethostname())())
