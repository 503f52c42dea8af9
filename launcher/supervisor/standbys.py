"""Starts the next attempt's keepers while the present attempt trains, and lets them go on after a fault.

They wait at a gate, which is a pipe: a line says that their attempt has begun, and its end that it never will.

A standby is no fork: one of a process that has imported torch would have the wrong variables, threads and imports.

They need 1.5 GiB free for each rank, leave below 0.5 GiB, and are the kernel's first choice to kill. On busy CPUs
they start within a minute of the first step.
"""

import json
import os
import subprocess
import time
from contextlib import suppress

import psutil

from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.memory import MemoryWatch, free_bytes
from launcher.supervisor.program import Program
from launcher.supervisor.ranks import Gate, Process, Ranks
from launcher.supervisor.standby_keeper import SPARE, read_first_step

BYTES_TO_START, BYTES_TO_STAY = 3 * 2**29, 2**29  # free for each rank on a node
QUIET_SECONDS = 1.0  # for which the CPUs are watched
IDLE_CPUS = 0.6  # for each rank on a node, at which standbys cost the training nothing
BUSY_STARTS, MAX_BUSY_SECONDS = 3, 60  # otherwise it first trains so many times as long as it took to start
LEAVE_SECONDS = 3.0
PROGRAM_SECONDS = 60.0  # between looks at the checkpoint that the next attempt would be given


def is_due(seconds_to_start: float, seconds_trained: float, idle_cpus_per_rank: float) -> bool:
    """Standbys cost as much CPU time as a start, which a short run should not pay."""
    return idle_cpus_per_rank >= IDLE_CPUS or seconds_trained >= min(BUSY_STARTS * seconds_to_start, MAX_BUSY_SECONDS)


class Standbys:
    """Those for the attempt after this one, which has these `variables`."""

    def __init__(self, attempt: OpenAttempt, ranks: Ranks, program: Program, variables: dict[str, str]) -> None:
        self._attempt, self._ranks, self._program, self._variables = attempt, ranks, program, variables
        self._setting = attempt.config.recovery.standby
        self._are_wanted = self._setting is not False
        self._ranks_per_node = attempt.config.resources.ranks_per_node * attempt.config.resources.pack
        self._start_time = time.monotonic()
        self._first_step_time: float | None = None
        self._idle = self._start_time, 0.0  # a time, and the CPUs' idle seconds until then
        self._waiting: _Waiting | None = None

    def tend(self) -> None:
        """Called while the attempt goes well."""
        if self._waiting is None:
            if self._are_wanted and self._are_due():
                self._are_wanted = False
                self._start()
        elif self._waiting.memory.has_run_short():
            self.dismiss()
        elif time.monotonic() > self._waiting.next_look:
            self._waiting.next_look += PROGRAM_SECONDS
            if self._waiting.program != self._next_program():
                self.dismiss()
                self._start()

    def release(self, attempt: OpenAttempt, program: Program, variables: dict[str, str]) -> list[Process]:
        """The processes of the attempt that begins, which get these last variables. Empty if it needs fresh ones."""
        waiting, previous = self._waiting, attempt.previous
        # Any other end has come by a signal, which the standbys may have had too.
        follows_a_fault = previous and previous.failure and attempt.number == self._attempt.number + 1
        are_alive = waiting and all(each.poll() is None for each in waiting.processes)
        if not (waiting and follows_a_fault and are_alive and waiting.program == program):
            self.dismiss()
            return []
        self._waiting = None
        waiting.gate.close(f"{json.dumps(variables)}\n")
        return waiting.processes

    def dismiss(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        waiting.gate.close("")
        deadline = time.monotonic() + LEAVE_SECONDS
        for process in waiting.processes:
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                self._ranks.kill(process)

    def _are_due(self) -> bool:
        now = time.monotonic()
        if self._first_step_time is None:
            if read_first_step(self._attempt.run, self._attempt.number, task=0) is None:
                return False
            self._first_step_time, self._idle = now, (now, _idle_seconds())
        if self._setting is True:
            return True
        if now - self._idle[0] < QUIET_SECONDS:
            return False
        (then, earlier), self._idle = self._idle, (now, _idle_seconds())
        idle_cpus = (self._idle[1] - earlier) / (now - then)
        first_step = self._first_step_time
        return is_due(first_step - self._start_time, now - first_step, idle_cpus / self._ranks_per_node)

    def _start(self) -> None:
        allocated = self._ranks.allocated
        if self._ranks.takes_standbys and free_bytes(allocated) >= BYTES_TO_START * self._ranks_per_node:
            spare = BYTES_TO_STAY * self._ranks_per_node
            self._waiting = waiting = _Waiting(self._next_program(), MemoryWatch(allocated, spare))
            variables = self._variables | {SPARE: json.dumps([spare, allocated.marks])}
            try:
                waiting.processes = self._ranks.start(waiting.program, variables, waiting.gate)
            except OSError:  # too many processes, say
                self.dismiss()

    def _next_program(self) -> Program:
        return self._attempt.script.resuming_now(self._program) if self._attempt.script else self._program


class _Waiting:
    def __init__(self, program: Program, memory: MemoryWatch) -> None:
        self.program, self.memory, self.gate = program, memory, Gate()
        self.processes: list[Process] = []
        self.next_look = time.monotonic() + PROGRAM_SECONDS


def _idle_seconds() -> float:
    """Of the CPUs that this process may use."""
    times = psutil.cpu_times(percpu=True)
    with suppress(IndexError):  # a container may number them anew
        times = [times[cpu] for cpu in os.sched_getaffinity(0)]
    return sum(each.idle for each in times)
