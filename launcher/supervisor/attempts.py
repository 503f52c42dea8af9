"""Opens and closes an attempt. The supervisor does this, or rank 0 where there is none."""

import logging
import time
from itertools import count

import msgspec

from launcher.runs.directory import Run
from launcher.runs.events import first_failure, rank_events, read_progress, record_event
from launcher.runs.history import read_history
from launcher.runs.protocol import TIME_LIMIT_WARNING, Completed, Ended, Ending, Failure, Started
from launcher.supervisor.allocation import Allocation, Notice, RequeueFailed
from launcher.supervisor.decision import Decision, Evidence, decide

REQUEUE_TRIES = 10
REQUEUE_PAUSE_SECONDS = 5

# After these, a rank's failure is only a side effect, unless it is the user's own error.
_OUTSIDE_REASONS = ("completed", "cancelled", "preempted", "requeued", "time_limit", "signal")

log = logging.getLogger(__name__)


class OpenAttempt:
    def __init__(
        self,
        run: Run,
        submission: int,
        ranks: int,
        allocation: Allocation | None,
        supervised: bool,
        start_time: float | None = None,
    ) -> None:
        self.run, self.submission, self.allocation, self.supervised = run, submission, allocation, supervised
        self.max_failures = run.config().recovery.max_failures
        history = read_history(run)
        self.earlier = tuple(history.attempts_of(submission))
        self.notice: Notice | None = None
        started = Started(time=start_time or time.time(), submission=submission, ranks=ranks)
        if allocation:
            started.job_id, started.nodes = allocation.job_id, allocation.nodes
        for self.number in count(history.attempts[-1].number + 1 if history.attempts else 1):
            try:
                record_event(run.attempt_file(self.number), started, first=True)
                break
            except FileExistsError:  # a stale listing on a network file system
                continue

    def requeue_if_job_is_ending(self) -> None:
        """Requeues while the ranks are still saving, since the scheduler's KILL may come before they are done."""
        if self.allocation is None or (notice := self.allocation.notice()).cause is None:
            return
        self.notice = notice
        decision = decide(self._evidence(notice, saving=True))
        record_event(self.run.attempt_file(self.number), Ending(reason=decision.reason))
        if decision.action == "requeue" and self._requeue(decision, notice) == decision:
            self.notice = notice._replace(requeued=True)

    def close(self, signalled: bool = False, failure: Failure | None = None) -> Decision:
        """Decides what comes next, records it, and requeues if due. `failure` counts if no rank recorded one."""
        notice = self.notice or (self.allocation.notice() if self.allocation else None)
        evidence = self._evidence(notice, signalled, failure)
        decision, failure = decide(evidence), evidence.failure
        if failure and failure.kind != "error" and decision.reason in _OUTSIDE_REASONS:
            failure = None
        self._record_end(decision, failure)  # first, since a requeue ends this very process
        if decision.action == "requeue" and notice:
            outcome = self._requeue(decision, notice)
            if outcome != decision:
                decision = outcome
                self._record_end(decision, failure)
        log.info("Attempt %d ended: %s. Next: %s.", self.number, decision.reason, decision.action)
        return decision

    def _record_end(self, decision: Decision, failure: Failure | None) -> None:
        ended = Ended(**decision._asdict(), failure=failure, end_time=time.time())
        if progress := read_progress(self.run, self.number):
            ended = msgspec.structs.replace(ended, **msgspec.structs.asdict(progress) | {"time": ended.time})
        record_event(self.run.attempt_file(self.number), ended)

    def _evidence(
        self, notice: Notice | None, signalled: bool = False, fallback: Failure | None = None, saving: bool = False
    ) -> Evidence:
        events = rank_events(self.run, self.number)
        failure = first_failure(events) or fallback
        return Evidence(
            completed=any(isinstance(event, Completed) for event in events),
            cancel_requested=self.run.submission_file(self.submission, "cancel").exists(),
            notice=notice,
            supervised=self.supervised,
            supervisor_signalled=signalled,
            warned=any(TIME_LIMIT_WARNING.name in event.signals for event in events),
            failure=failure,
            made_progress=self._made_progress(saving),
            node_can_be_spared=self._can_spare_node_of(failure),
            earlier=self.earlier,
            max_failures=self.max_failures,
        )

    def _made_progress(self, saving: bool) -> bool:
        if (progress := read_progress(self.run, self.number)) is None:
            return False
        # With the ranks still saving, the steps that they have done are about to count.
        return (progress.end_step if saving else progress.saved_step) > progress.start_step

    def _can_spare_node_of(self, failure: Failure | None) -> bool:
        if self.allocation is None or failure is None or failure.node is None or failure.kind == "peer":
            return False
        return self.allocation.can_spare(failure.node)

    def _requeue(self, decision: Decision, notice: Notice) -> Decision:
        """A busy or restarting scheduler gets more tries, and between them a cancellation still wins."""
        assert self.allocation
        for tries_left in reversed(range(REQUEUE_TRIES)):
            if notice.requeued:
                break
            try:
                self.allocation.requeue(decision.exclude)
                break
            except RequeueFailed as error:
                notice = self.allocation.notice()
                if notice.cause == "cancelled":
                    return Decision("cancel", "cancelled")
                if not notice.requeued and (error.is_refusal or not tries_left):
                    return Decision("stop", decision.reason, f"it could not be requeued: {error}")
                time.sleep(0 if notice.requeued else REQUEUE_PAUSE_SECONDS)
        return decision
