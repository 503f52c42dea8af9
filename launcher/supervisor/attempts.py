"""Opens and closes an attempt. The supervisor does this, or rank 0 where there is none."""

import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import msgspec

from launcher.runs.directory import Run
from launcher.runs.events import first_failure, fold_rank_files, rank_events, read_progress, record_event, with_rescue
from launcher.runs.history import read_history
from launcher.runs.protocol import (
    TIME_LIMIT_WARNING,
    Ended,
    Ending,
    Failure,
    NodesLost,
    ProgressRecord,
    Started,
)
from launcher.supervisor.allocation import Allocation, Notice, RequeueFailed
from launcher.supervisor.decision import Decision, Evidence, decide, is_brief, work_is_done
from launcher.supervisor.notifications import notify
from launcher.supervisor.pruning import Pruner
from launcher.supervisor.script_progress import ScriptProgress

REQUEUE_TRIES = 10
REQUEUE_PAUSE_SECONDS = 5
CANCEL_POLL_SECONDS = 1

# After these, a rank's failure is only a side effect, unless it is the user's own error.
_OUTSIDE_REASONS = ("completed", "pruned", "cancelled", "preempted", "requeued", "time_limit", "signal")

log = logging.getLogger(__name__)


class OpenAttempt:
    """The attempt that is under way. Making it records `Started`, and `close` records `Ended`."""

    def __init__(
        self,
        run: Run,
        submission: int,
        ranks: int,
        allocation: Allocation | None,
        supervised: bool,
        start_time: float | None = None,
        remarks: Sequence[str] = (),
    ) -> None:
        self.run, self.submission, self.allocation, self.supervised = run, submission, allocation, supervised
        self.config = config = run.config()
        self.ranks, self.tasks = ranks, ranks // config.ranks_per_task
        self.is_warned = False  # whether the time limit's warning came to the supervisor
        history = read_history(run)
        self.earlier = tuple(history.attempts_of(submission))
        self.notice: Notice | None = None
        started = Started(time=start_time or time.time(), submission=submission, ranks=ranks)
        started.is_command, started.remarks = config.command is not None, list(remarks)
        if allocation:
            started.job_id, started.job_script, started.nodes = allocation.job_id, allocation.script, allocation.nodes
        run.make_folders()
        if history.attempts:
            fold_rank_files(run, history.attempts[-1].number)
        if self.earlier and self.earlier[-1].reason in (None, "node_failure") and not self.earlier[-1].lost_nodes:
            self._name_lost_nodes(self.earlier[-1].number, self.earlier[-1].nodes)
        for self.number in count(history.attempts[-1].number + 1 if history.attempts else 1):
            try:
                record_event(run.attempt_file(self.number), started, first=True)
                break
            except FileExistsError:  # a stale listing on a network file system
                continue
        self.previous = history.attempts[-1] if history.attempts else None
        self.script = ScriptProgress(run, self.number, config.command, history.attempts) if config.command else None
        self.pruner = Pruner(run, self.number, config.prune, history.attempts)
        self._has_had_steps = any(attempt.end_step is not None for attempt in history.attempts)
        self._is_closed = threading.Event()
        if not supervised:
            threading.Thread(target=self._stop_when_cancelled, daemon=True).start()

    @property
    def is_cancelled(self) -> bool:
        return self.run.cancel_mark(self.submission).exists()

    def _stop_when_cancelled(self) -> None:
        """Sends TERM to this process once the run is cancelled, since no supervisor is there to do it."""
        while not self._is_closed.wait(CANCEL_POLL_SECONDS):
            if os.path.exists(self.run.cancel_mark(self.submission)):
                os.kill(os.getpid(), signal.SIGTERM)
                return

    def note_progress(self) -> bool:
        """Whether a command that reports no steps has made progress. It is recorded, for the attempts that follow."""
        return bool(self.script and self._reports_no_steps() and self.script.update())

    def _reports_no_steps(self) -> bool:
        return bool(self.script) and not self._has_had_steps and read_progress(self.run, self.number) is None

    def requeue_if_job_is_ending(self) -> None:
        """Requeues while the ranks are still saving, since the scheduler's KILL may come before they are done."""
        if self.allocation is None or (notice := self.allocation.notice()).cause is None:
            return
        self.notice = notice
        decision = decide(evidence := self._evidence(notice, saving=True))
        record_event(self.run.attempt_file(self.number), Ending(reason=decision.reason))
        if decision.action == "fail" and self._reports_no_steps():  # such a command may well stay until the KILL
            self._record_end(decision, evidence.failure)
        if decision.action == "requeue" and self._requeue(decision, notice) == decision:
            self.notice = notice._replace(requeued=True)
        if notice.cause == "node_failure":
            self._name_lost_nodes(self.number, self.allocation.nodes)

    def _name_lost_nodes(self, attempt: int, nodes: str | None) -> None:
        if self.allocation and nodes and (lost := self.allocation.lost_among(nodes)):
            record_event(self.run.attempt_file(attempt), NodesLost(nodes=lost))

    def close(self, signalled: bool = False, failure: Failure | None = None) -> Decision:
        """Decides what comes next, records it, and requeues if due. `failure` counts if no rank recorded one."""
        self._is_closed.set()
        notice = self.notice or (self.allocation.notice() if self.allocation else None)
        evidence = self._evidence(notice, signalled, failure)
        decision, failure = self._decide(evidence), evidence.failure
        if failure and (failure.kind != "error" or decision.action == "prune") and decision.reason in _OUTSIDE_REASONS:
            failure = None
        self._record_end(decision, failure)  # first, since a requeue ends this very process
        if decision.action == "requeue" and notice:
            outcome = self._requeue(decision, notice)
            if outcome != decision:
                decision = outcome
                self._record_end(decision, failure)
        log.info("Attempt %d ended: %s. Next: %s.", self.number, decision.reason, decision.action)
        notify(self.run, self.config.notify, decision, failure, self.allocation)
        return decision

    def _decide(self, evidence: Evidence) -> Decision:
        """Decides, and asks the scheduler about a node only if the job is to leave it, since asking is slow."""
        decision = decide(evidence)
        if decision.exclude and self.allocation and not self.allocation.can_spare(decision.exclude):
            kept = f"{decision.exclude} keeps failing, but the job might never start without it"
            decision = decide(replace(evidence, node_can_be_spared=False))
            return decision._replace(note="; ".join(filter(None, [decision.note, kept])))
        return decision

    def _record_end(self, decision: Decision, failure: Failure | None) -> None:
        ended = Ended(**decision._asdict(), failure=failure, end_time=time.time())
        if progress := self._progress():
            ended = msgspec.structs.replace(ended, **msgspec.structs.asdict(progress) | {"time": ended.time})
        record_event(self.run.attempt_file(self.number), ended)

    def _evidence(
        self, notice: Notice | None, signalled: bool = False, fallback: Failure | None = None, saving: bool = False
    ) -> Evidence:
        events = rank_events(self.run, self.number)
        failure = first_failure(events) or fallback
        warned = self.is_warned or any(TIME_LIMIT_WARNING.name in event.signals for event in events)
        progress = self._progress()
        completed = work_is_done(events, progress, bool(self.config.command), self.tasks if self.supervised else None)
        self.pruner.conclude(failure, completed)
        if self.pruner.error:
            failure, completed = self.pruner.error, False
        made_progress = self._made_progress(progress, saving)
        script = self.script if self._reports_no_steps() else None
        return Evidence(
            completed=completed,
            cancel_requested=self.is_cancelled,
            why_pruned=self.pruner.why_pruned,
            notice=notice,
            supervised=self.supervised,
            supervisor_signalled=signalled,
            warned=warned,
            failure=failure,
            made_progress=made_progress,
            progress_is_slight=bool(progress and progress.only_for_recovery and is_brief(progress.seconds))
            and not saving,
            reports_no_steps=script is not None,
            progress_shows_later=script is not None and script.command.checkpoints is None,
            starts_over=script is not None and script.starts_over() and not (saving and script.command.checkpoints),
            node_can_be_spared=self._may_leave_node_of(failure),
            earlier=self.earlier,
            max_failures=self.config.recovery.max_failures,
        )

    def _progress(self) -> ProgressRecord | None:
        progress = read_progress(self.run, self.number)
        return progress and with_rescue(progress, rank_events(self.run, self.number))

    def _made_progress(self, progress: ProgressRecord | None, saving: bool) -> bool:
        if progress is None:
            return self.note_progress() or (saving and self.script is not None)
        # With the ranks still saving, the steps that they have done are about to count.
        return progress.has_validated or (progress.end_step if saving else progress.saved_step) > progress.start_step

    def _may_leave_node_of(self, failure: Failure | None) -> bool:
        return bool(self.allocation and failure and failure.node and failure.kind != "peer")

    def _requeue(self, decision: Decision, notice: Notice) -> Decision:
        """Requeues the job, and returns what came of that. It retries a busy scheduler, unless the job is cancelled."""
        assert self.allocation
        for tries_left in reversed(range(REQUEUE_TRIES)):
            if notice.requeued:
                break
            try:
                self.allocation.requeue()
                break
            except RequeueFailed as error:
                notice = self.allocation.notice()
                if notice.cause == "cancelled":
                    return Decision("cancel", "cancelled")
                if not notice.requeued and (error.is_refusal or not tries_left):
                    return Decision("stop", decision.reason, f"it could not be requeued: {error}")
                time.sleep(0 if notice.requeued else REQUEUE_PAUSE_SECONDS)
        self.allocation.prepare_return(decision.exclude)
        return decision
