"""Times training loops against each other. Each has its own processes, and they take short turns in a random order.

A machine's speed drifts by more than the loops differ, but hardly within a round. A loop needs no change but a call of
`tick()` in its model, so that a framework which owns the loop is timed as any other.
"""

import math
import multiprocessing
import os
import random
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed import TCPStore

from benchmarks import measure
from jobs.occupancy_flow.heap import keep_freed_memory

Loop = Callable[[Path], object]  # trains for ever, and may write in the folder
WARM_UP_ROUNDS = 2
STARTS = measure.ROUNDS


class Seconds(NamedTuple):
    """Of a step: the CPU time of all threads, as a mean over the ranks, and the time on the clock."""

    cpu: float
    wall: float


class _Player:
    """Its process's clocks stand still between its turns, or work for each second would be due in every turn."""

    def __init__(self, line: Connection, steps: int) -> None:
        self._line, self._steps, self._ticks = line, steps, 0
        self._start, self._waited = Seconds(0, 0), 0.0
        self._clock, self._paused_at = time.monotonic, math.inf

    def now(self) -> float:
        return min(self._clock(), self._paused_at) - self._waited

    def tick(self) -> None:
        if self._ticks % self._steps == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start, self._start = self._start, Seconds(time.process_time(), self.now())
            self._paused_at = self._clock()
            self._line.send(Seconds(*((end - at) / self._steps for at, end in zip(start, self._start, strict=True))))
            self._line.recv()
            self._waited, self._paused_at = self._waited + self._clock() - self._paused_at, math.inf
        self._ticks += 1


_player: _Player


def tick() -> None:
    """Call it once in each step. At the end of a turn, it waits for the next."""
    _player.tick()


def take_turns(
    loops: Mapping[str, Loop], ranks: int, steps: int, rounds: int, starts: int = STARTS
) -> dict[str, list[Seconds]]:
    """Each loop's turns of `steps` steps: `rounds` for each start, which has new processes."""
    turns: dict[str, list[Seconds]] = {name: [] for name in loops}
    for _ in range(starts):
        with ExitStack() as stack:
            lines = {name: stack.enter_context(_started(loop, ranks, steps)) for name, loop in loops.items()}
            for number in range(-WARM_UP_ROUNDS, rounds):
                for name in random.sample(list(loops), len(loops)):
                    seconds = _turn(lines[name])
                    if number >= 0:
                        turns[name].append(seconds)
    return turns


def ratio(values: list[float], references: list[float]) -> str:
    """The geometric mean of the rounds' ratios, with its 95% confidence interval.

    The rounds of one start share their processes' luck, so the interval comes from the starts' means.
    """
    means = (np.exp(np.log(each).reshape(STARTS, -1).mean(axis=1)) for each in (values, references))
    return measure.ratio(*means, digits=3)


def _turn(lines: list[Connection]) -> Seconds:
    for line in lines:
        line.send("go")
    cpu, wall = zip(*(line.recv() for line in lines), strict=True)
    return Seconds(statistics.fmean(cpu), max(wall))


@contextmanager
def _started(loop: Loop, ranks: int, steps: int) -> Iterator[list[Connection]]:
    """Forks the ranks, with torchrun's variables, and waits until they have come to their first step."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    variables = {"OMP_NUM_THREADS": "1"}
    if ranks > 1:
        variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
        variables |= {"TORCHELASTIC_RUN_ID": "turns", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as ending:
        lines = []
        for rank in range(ranks):
            line, other_end = multiprocessing.Pipe()
            own = variables | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            arguments = (loop, Path(folder), _Player(other_end, steps), own)
            process = multiprocessing.get_context("fork").Process(target=_play, args=arguments)
            process.start()
            ending.callback(process.join)
            ending.callback(process.kill)
            other_end.close()
            lines.append(line)
        store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        for line in lines:
            line.recv()
        yield lines
        del store


def _play(loop: Loop, folder: Path, player: _Player, variables: dict[str, str]) -> None:
    global _player
    _player = player
    os.environ.update(variables)
    time.monotonic = time.perf_counter = player.now
    torch.set_num_threads(1)
    # How much memory malloc returns, to fault it in again in the next step, is luck, and worth 5% of a process's speed.
    keep_freed_memory()
    with open(os.devnull, "w") as sys.stdout:
        loop(folder)
