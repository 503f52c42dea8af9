"""The small parent of one rank: `python -m launcher.backends.keeper MODULE [ARG ...]` runs MODULE in a child.

A rank cannot report its own KILL or segfault, and it cannot end its loader workers afterwards. Its keeper does both.
The rank also starts with the stop signals blocked, so one that comes during its imports waits for the handler.
"""

import signal

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGCHLD}
if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # before the other imports, to leave no gap

import faulthandler  # noqa: E402
import os  # noqa: E402
import runpy  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

from launcher.backends import processes  # noqa: E402
from launcher.backends.processes import DUMP_STACKS, STOP_SIGNALS  # noqa: E402
from launcher.errors import EXIT_RESUMABLE  # noqa: E402
from launcher.runs.directory import Run  # noqa: E402
from launcher.runs.files import record_event  # noqa: E402


def run_rank() -> None:
    processes.signal_when_parent_dies(signal.SIGKILL)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def keep(child: int) -> int:
    rank = int(os.environ.get("LAUNCHER_RANK") or os.environ["SLURM_PROCID"])
    path = Run(Path(os.environ["LAUNCHER_RUN"])).attempt_file(int(os.environ["LAUNCHER_ATTEMPT"]), f"rank-{rank}.jsonl")

    def record_failure(kind: str, message: str) -> None:
        record_event(path, "failed", kind=kind, message=message, rank=rank, node=processes.node_name(), hardware=True)

    while True:
        number = signal.sigwait(_SIGNALS)
        if number in STOP_SIGNALS:
            os.kill(child, signal.SIGTERM if number == signal.SIGINT else number)
        elif number == DUMP_STACKS:
            if os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG):
                record_failure("hung", "The process was stopped by a signal and never continued.")
            processes.dump_stacks(child)
        elif number == signal.SIGHUP:  # the supervisor is gone
            processes.signal_descendants(os.getpid(), signal.SIGKILL)
            return 1
        elif (code := _reap(child)) is not None:
            break
    processes.signal_descendants(os.getpid(), signal.SIGKILL)
    if code in (0, EXIT_RESUMABLE):
        return 0  # any other code would make srun end the other ranks
    if code > 0:
        record_failure("crashed", f"The process exited with code {code}. See its log.")
    else:
        hint = " The usual cause is running out of memory." if code == -signal.SIGKILL else ""
        record_failure("killed", f"The process was killed by {signal.Signals(-code).name}.{hint}")
    return 1


def _reap(child: int) -> int | None:
    """Collects the children that have ended, adopted ones too. Returns the rank's exit code once it is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


if __name__ == "__main__":
    processes.adopt_orphans()
    processes.signal_when_parent_dies(signal.SIGHUP)
    if child := os.fork():
        sys.exit(keep(child))
    run_rank()
