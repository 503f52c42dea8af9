"""What the supervisor needs from the place where the ranks run."""

import os
import subprocess
from typing import Protocol

from launcher.supervisor.program import Program
from launcher.supervisor.sampling import Allocated

GATE = "LAUNCHER_GATE"  # for a keeper that is started ahead of its attempt: the descriptor at which it waits

Process = subprocess.Popen[bytes]


class Gate:
    """Pipes to keepers that wait."""

    def __init__(self) -> None:
        self._pipes: list[tuple[int, int]] = []

    def new_reader(self) -> int:
        self._pipes.append(os.pipe())
        return self._pipes[-1][0]

    def close(self, line: str) -> None:
        for reader, writer in self._pipes:
            os.write(writer, line.encode())
            os.close(writer)
            os.close(reader)


class Ranks(Protocol):
    """On this machine, or on an allocation's nodes."""

    size: int
    allocated: Allocated  # of the supervisor's own node
    takes_standbys: bool  # whether a second set of keepers can wait beside the first

    def address(self) -> str:
        """Where the ranks reach rank 0."""

    def start(self, program: Program, environment: dict[str, str], gate: Gate | None = None) -> list[Process]: ...

    def kill(self, process: Process) -> None: ...
