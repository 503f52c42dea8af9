"""Watches the ranks of a user's command, which may end one by one and need not give any sign of life."""

import math
import time
from collections.abc import Callable

from launcher.config.durations import to_seconds
from launcher.runs.events import first_failure, read_progress
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.protocol import Exited, Failure, RankEvent, Stopped
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.faults import PEER_SECONDS
from launcher.supervisor.watch import REPORT_SECONDS, Watch

SEARCH_SECONDS = 60.0  # between searches for a command's checkpoints


class ScriptWatch(Watch):
    def __init__(self, attempt: OpenAttempt, signals: list[int], is_in_charge: Callable[[], bool]) -> None:
        assert attempt.signs
        self.signs, self.command = attempt.signs, attempt.signs.command
        self.last_stamp: object = None
        self.next_stamp = 0.0
        super().__init__(attempt, signals, is_in_charge)
        self.heartbeat = Heartbeat(self.run, hang_seconds=10)  # for `status` alone
        self.next_search = time.monotonic() + SEARCH_SECONDS

    def _look(self) -> None:
        super()._look()
        if not self.is_in_charge():
            return
        self.heartbeat.beat()
        if time.monotonic() > self.next_search and not self.is_stopping:  # recorded now, in case this node dies
            self.next_search = time.monotonic() + SEARCH_SECONDS
            self.attempt.note_progress()

    def _end_after_fault(self, events: list[RankEvent]) -> None:
        failure = first_failure(events)
        seconds = PEER_SECONDS if failure and failure.kind == "peer" else REPORT_SECONDS
        self._kill_within(0 if self.has_hung else seconds)

    def _seconds_to_save(self) -> float:
        """How long a command gets to leave after its notice. Under a scheduler, that sets the limit."""
        if self.attempt.allocation or read_progress(self.run, self.attempt.number):
            return math.inf
        return to_seconds(self.command.save_timeout)

    def _work_is_saved(self, events: list[RankEvent]) -> bool:
        have_exited = sum(isinstance(event, Exited) for event in events) == self.signs.tasks
        return have_exited or any(isinstance(event, Stopped) for event in events)

    def _stamp(self) -> object:
        """The command's latest sign of life. It is read seldom, since that may open a file for every rank."""
        if self.command.watch and time.monotonic() >= self.next_stamp:
            self.next_stamp = time.monotonic() + self.hang_seconds / 20
            self.last_stamp = self.signs.stamp()
        return self.last_stamp

    def _shows_no_progress(self) -> bool:
        return self.command.watch is not None and self.watchdog.has_tripped()

    def _ask_for_stacks(self) -> None:
        """Does nothing, since that signal means something else to a script."""

    def _describe_hang(self) -> Failure:
        what = "No output" if self.command.watch == "output" else f"No change to {self.command.watch}"
        return Failure("hung", f"{what} for {self.hang_seconds:g} s (command.watch, recovery.hang_timeout).")
