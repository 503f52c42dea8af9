"""Watches the ranks of one attempt, until they have ended or should be killed."""

import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from launcher.config.durations import to_seconds
from launcher.runs.events import first_failure, rank_events, read_progress, record_event
from launcher.runs.heartbeat import Heartbeat, Watchdog, modification_time
from launcher.runs.logs import DEBUGGER_PROMPT, Tail
from launcher.runs.protocol import (
    CLEAN_ENDS,
    TIME_LIMIT_WARNING,
    Aborting,
    CanRescue,
    Exited,
    Failed,
    Failure,
    RankEvent,
    Rescued,
    Rescuing,
    StacksRequested,
    Stopped,
    keeper_poll_seconds,
)
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.decision import work_is_done
from launcher.supervisor.faults import describe_hang
from launcher.supervisor.program import RESCUE_SECONDS
from launcher.supervisor.ranks import Process
from launcher.supervisor.stacks import request_file
from launcher.supervisor.standby_keeper import read_first_step

POLL_SECONDS = 0.02
LOOK_SECONDS = 0.5  # between looks at the run directory
REPORT_SECONDS = 2.0  # for the other ranks to record their side of a failure, and for stacks to be written
PEER_SECONDS = 10.0  # from a lost peer until the cause is known: a script or torchrun can be slow to exit
ANSWER_SECONDS = 10.0  # for the survivors of a fault to begin saving
EXIT_SECONDS = 20.0  # for the ranks to exit once their work is saved
SEARCH_SECONDS = 60.0  # between searches for a command's checkpoints

log = logging.getLogger(__name__)


class Watch:
    """`signals` grows as the supervisor receives them. A command's ranks may end one by one, and may be silent."""

    def __init__(
        self, attempt: OpenAttempt, signals: list[int], is_in_charge: Callable[[], bool], while_well: Callable[[], None]
    ) -> None:
        self.while_well = while_well
        self.attempt, self.run, self.signals, self.is_in_charge = attempt, attempt.run, signals, is_in_charge
        self.hang_seconds = to_seconds(attempt.config.recovery.hang_timeout)
        self.command = attempt.config.command
        self._stacks_asked = modification_time(request_file(self.run))
        self._signs: object = None
        self._next_signs, self._next_search = 0.0, time.monotonic() + SEARCH_SECONDS
        self.watchdog = Watchdog(self._stamp, self.hang_seconds)
        self.heartbeat = Heartbeat(self.run, hang_seconds=10, of_supervisor=True)  # for `status`
        self.processes: list[Process] = []
        self.is_stopping = self.is_dismissed = self.has_hung = False
        self.deadline = math.inf
        self.fault_time: float | None = None

    def wait(self, processes: list[Process]) -> Failure | None:
        """Waits for the ranks to end, or for the time to kill them. Returns a failure that they could not record."""
        self.processes, next_look = processes, 0.0
        while any(process.poll() is None for process in processes) and time.monotonic() < self.deadline:
            time.sleep(POLL_SECONDS)
            if self.signals and not self.is_stopping:
                self._stop()
            if self.signals.count(signal.SIGINT) > 1:
                break
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + LOOK_SECONDS
                with suppress(OSError):  # a network file system's hiccup must not end the ranks
                    self._look()
        return self._unrecorded_failure()

    def _stop(self) -> None:
        self.is_stopping = True
        if self.attempt.allocation is None:  # a scheduler signals the ranks itself
            self._signal_ranks(signal.SIGTERM)
        if self.is_in_charge():
            self.attempt.requeue_if_job_is_ending()
        self._kill_within(self._seconds_to_save())
        if signal.SIGINT in self.signals:
            log.warning("Saving first. A second Ctrl-C leaves at once.")

    def _dismiss(self) -> None:
        """Ends a run that is cancelled or pruned. No scheduler does so, since its job may hold other runs."""
        self.is_dismissed = True
        if self.attempt.allocation is None:
            self._stop()
            return
        self._signal_ranks(TIME_LIMIT_WARNING)  # srun would answer TERM with KILL
        takes_no_notice = self.command and self.command.signal == "none"
        has_session = read_progress(self.run, self.attempt.number)
        self._kill_within(0 if takes_no_notice and not has_session else self._seconds_to_save())

    def _look(self) -> None:
        if not self.is_in_charge():
            self._kill_within(0)
            return
        self.heartbeat.beat()
        if (asked := modification_time(request_file(self.run))) != self._stacks_asked:
            self._stacks_asked = asked
            record_event(self.run.attempt_file(self.attempt.number), StacksRequested())
        if not self.is_dismissed and (self.attempt.is_cancelled or self.attempt.pruner.look()):
            self._dismiss()
        events = rank_events(self.run, self.attempt.number)
        has_failed = any(isinstance(event, Failed) for event in events) or any(each.poll() for each in self.processes)
        if has_failed or self.has_hung:
            self._end_after_fault(events)
        elif self._work_is_saved(events):
            self._kill_within(EXIT_SECONDS)
        elif self._shows_no_progress() and not self._is_in_the_debugger():
            self.has_hung = True
            self._end_after_fault(events)
        elif not (self.is_stopping or self.is_dismissed):
            self.while_well()
        if time.monotonic() > self._next_search and not self.is_stopping:  # recorded now, in case this node dies
            self._next_search = time.monotonic() + SEARCH_SECONDS
            self.attempt.note_progress()

    def _end_after_fault(self, events: list[RankEvent]) -> None:
        """Records `Aborting`, which tells the survivors to save, and has them killed once they have done so."""
        if self.fault_time is None:
            self.fault_time = time.monotonic()
            record_event(self.run.attempt_file(self.attempt.number), Aborting(is_hang=self.has_hung))
        if time.monotonic() - self.fault_time >= self._seconds_to_rescue(events):
            self._kill_within(self._seconds_to_report(first_failure(events)))

    def _seconds_to_report(self, failure: Failure | None) -> float:
        """How long the ranks get to record the cause."""
        if self.has_hung:
            return keeper_poll_seconds(self.attempt.ranks) + REPORT_SECONDS
        if failure is None or failure.kind == "peer":
            return PEER_SECONDS if self.command and failure else REPORT_SECONDS
        return REPORT_SECONDS if self.command else 0  # a script may still be printing its traceback

    def _seconds_to_rescue(self, events: list[RankEvent]) -> float:
        """How long after the fault the survivors may still take, by how far they have got."""
        begun = {event.rank: event.time for event in events if isinstance(event, CanRescue)}  # the latest training
        events = [event for event in events if event.time >= begun.get(getattr(event, "rank", -1), 0)]
        rescues = [event for event in events if isinstance(event, Rescued) and event.is_final]
        if any(each.why_not is None for each in rescues):
            return 0
        done = {event.rank for event in events if isinstance(event, Failed)} | {each.rank for each in rescues}
        awaited = begun.keys() - done
        if any(isinstance(event, Rescuing) and event.rank in awaited for event in events):
            return RESCUE_SECONDS
        return ANSWER_SECONDS if awaited else 0

    def _seconds_to_save(self) -> float:
        """How long the ranks get to leave after a stop signal. Under a scheduler, that sets a command's limit."""
        if read_progress(self.run, self.attempt.number):
            return math.inf
        if self.command is None:  # while it starts, a Job has nothing to save
            return 0
        timeout = None if self.attempt.allocation and not self.is_dismissed else self.command.save_timeout
        return math.inf if timeout is None else to_seconds(timeout)

    def _work_is_saved(self, events: list[RankEvent]) -> bool:
        if self.command is None:
            return any(isinstance(event, CLEAN_ENDS) for event in events)
        have_exited = sum(isinstance(event, Exited) for event in events) == self.attempt.tasks
        return have_exited or any(isinstance(event, Stopped) for event in events)

    def _stamp(self) -> object:
        """The latest sign of life. A command's own are read seldom, since that may open a file for every rank."""
        if self.attempt.script is None:
            return modification_time(self.run.heartbeat)
        if self._has_watchdog() and time.monotonic() >= self._next_signs:
            self._next_signs = time.monotonic() + self.hang_seconds / 20
            has_stepped = read_first_step(self.run, self.attempt.number, task=0) is not None
            self._signs = (
                has_stepped,
                modification_time(self.run.heartbeat),
                self.attempt.script.sign_of_life(self.attempt.tasks),
            )
        return self._signs

    def _has_watchdog(self) -> bool:
        return self.command is None or self.command.watch is not None

    def _shows_no_progress(self) -> bool:
        if not self._has_watchdog():
            return False
        reports_steps = self.command is None or (self.run.home / "metrics.jsonl").exists()
        return self.watchdog.has_tripped(
            not self.run.progress_file(self.attempt.number).exists() if reports_steps else None
        )

    def _is_in_the_debugger(self) -> bool:
        return self.attempt.allocation is None and Tail(self.run.rank_log(0)).read(100).endswith(DEBUGGER_PROMPT)

    def _describe_hang(self) -> Failure:
        summary = f"No progress for {self.hang_seconds:g} s (recovery.hang_timeout). The logs have the stacks."
        if self.command:
            what = "No output" if self.command.watch == "output" else f"No change to {self.command.watch}"
            summary = f"{what} for {self.hang_seconds:g} s (command.watch, recovery.hang_timeout)."
        return describe_hang(summary, rank_events(self.run, self.attempt.number), self.attempt.ranks)

    def _unrecorded_failure(self) -> Failure | None:
        if self.has_hung:
            return self._describe_hang()
        events, progress = rank_events(self.run, self.attempt.number), read_progress(self.run, self.attempt.number)
        if self._work_is_saved(events):
            # A keeper does not hear of a Session in a container that hides the keeper's process.
            has_exited = work_is_done(events, None, is_command=True, keepers=self.attempt.tasks)
            if has_exited and not work_is_done(events, progress, is_command=True, keepers=self.attempt.tasks):
                return Failure("crashed", "The command exited with code 0 before its Session's loop had ended.")
            return None
        codes = sorted({process.poll() or 0 for process in self.processes})
        return Failure("killed", f"The ranks ended without saying why (exit codes {codes}). See the logs.")

    def _kill_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def _signal_ranks(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)
