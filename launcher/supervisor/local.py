"""Ranks as child processes on this machine."""

import os
import signal
import subprocess

from launcher.config.interpreter import search_path
from launcher.config.schema import Config
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.supervisor.processes import signal_descendants
from launcher.supervisor.program import Program, python_module
from launcher.supervisor.ranks import GATE, Gate, Process
from launcher.supervisor.sampling import Allocated


class LocalRanks:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.size, self.count = run, config.resources.ranks, config.tasks
        self.allocated, self.takes_standbys = Allocated(cpus=len(os.sched_getaffinity(0))), True

    def address(self) -> str:
        return "127.0.0.1"

    def start(self, program: Program, environment: dict[str, str], gate: Gate | None = None) -> list[Process]:
        shared = os.environ | environment | search_path()
        shared.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # Idle OpenMP threads spin for long by default, which makes a step several times slower on a busy workstation.
        if "OMP_WAIT_POLICY" not in shared:
            shared.setdefault("GOMP_SPINCOUNT", "1000")
        return [self._start(program, rank, shared, gate) for rank in range(self.count)]

    def _start(self, program: Program, rank: int, environment: dict[str, str], gate: Gate | None) -> Process:
        # Rank 0 has the terminal, so that breakpoint() gives a prompt. The others pass theirs, and wait for it.
        own = {protocol.RANK: str(rank), protocol.RANKS: str(self.count)} | ({"PYTHONBREAKPOINT": "0"} if rank else {})
        readers = [gate.new_reader()] if gate else []
        own |= {GATE: str(readers[0])} if gate else {}
        with self.run.rank_log(rank).open("ab") as log:
            return subprocess.Popen(
                python_module("launcher.supervisor", program.as_argument()).command,
                env=environment | own,
                stdin=subprocess.DEVNULL if rank else None,
                stdout=log,
                stderr=log,
                pass_fds=readers,
                start_new_session=True,  # Ctrl-C goes to the supervisor alone
            )

    def kill(self, process: Process) -> None:
        # The keeper is stopped first, or it would report our kill as a failure.
        process.send_signal(signal.SIGSTOP)
        signal_descendants(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
