"""Ranks as child processes on this machine."""

import os
import signal
import subprocess

from launcher.config.interpreter import search_path
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.supervisor.processes import signal_descendants
from launcher.supervisor.program import Program, python_module
from launcher.supervisor.supervisor import Process, with_threads


class LocalRanks:
    def __init__(self, run: Run, count: int) -> None:
        self.run, self.count = run, count

    def start(self, program: Program, environment: dict[str, str]) -> list[Process]:
        shared = with_threads(environment | search_path(), len(os.sched_getaffinity(0)) // self.count)
        shared.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # Idle OpenMP threads spin for long by default, which makes a step several times slower on a busy workstation.
        if "OMP_WAIT_POLICY" not in shared:
            shared.setdefault("GOMP_SPINCOUNT", "1000")
        return [self._start(program, rank, shared) for rank in range(self.count)]

    def _start(self, program: Program, rank: int, environment: dict[str, str]) -> Process:
        with self.run.rank_log(rank).open("ab") as log:
            return subprocess.Popen(
                python_module("launcher.supervisor", program.as_argument()).command,
                env=environment | {protocol.RANK: str(rank), protocol.RANKS: str(self.count)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes to the supervisor alone
            )

    def kill(self, process: Process) -> None:
        # The keeper is stopped first, or it would report our kill as a failure.
        process.send_signal(signal.SIGSTOP)
        signal_descendants(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
