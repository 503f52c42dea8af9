"""Opens and closes an attempt. The supervisor does this, or rank 0 where there is none."""

import logging
import time
from dataclasses import asdict
from itertools import count

from launcher.backends.decision import Decision, Evidence, decide
from launcher.backends.scheduler import Allocation, Notice, SlurmError
from launcher.runs.directory import Run
from launcher.runs.files import Record, record_event
from launcher.runs.history import Failure, first_failure, rank_records, read_history, read_progress

REQUEUE_TRIES = 10
REQUEUE_PAUSE_SECONDS = 5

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
        fields: Record = {"time": start_time or time.time(), "submission": submission, "ranks": ranks}
        fields |= {"job_id": allocation.job_id, "nodes": allocation.nodes} if allocation else {}
        for self.number in count(history.attempts[-1].number + 1 if history.attempts else 1):
            try:
                record_event(run.attempt_file(self.number), "started", first=True, **fields)
                break
            except FileExistsError:  # a stale listing on a network file system
                continue

    def heed_slurm(self) -> None:
        """SLURM is ending the job and KILL will follow, perhaps before the save is done: secure the way back now."""
        if self.allocation is None or (notice := self.allocation.notice()).cause is None:
            return
        self.notice = notice
        decision = decide(self._evidence(notice, saving=True))
        record_event(self.run.attempt_file(self.number), "ending", reason=decision.reason)
        if decision.action == "requeue" and self._requeue(decision, notice) == decision:
            self.notice = notice._replace(requeued=True)

    def close(self, signalled: bool = False, failure: Failure | None = None) -> Decision:
        """Decides what comes next, records it, and requeues if due. `failure` counts if no rank recorded one."""
        notice = self.notice or (self.allocation.notice() if self.allocation else None)
        evidence = self._evidence(notice, signalled, failure)
        decision = decide(evidence)
        interrupted = decision.reason in ("completed", "cancelled", "preempted", "requeued", "time_limit", "signal")
        shown = evidence.failure if evidence.failure and (not interrupted or evidence.failure.kind == "error") else None
        progress = read_progress(self.run, self.number)
        progress.pop("time", None)

        def record(decision: Decision) -> None:
            fields: Record = decision._asdict() | {"failure": shown and asdict(shown), "end_time": time.time()}
            record_event(self.run.attempt_file(self.number), "ended", **progress, **fields)

        # Recorded first: a requeue ends this very process.
        record(decision)
        if decision.action == "requeue" and notice and (outcome := self._requeue(decision, notice)) != decision:
            record(decision := outcome)
        log.info("Attempt %d ended: %s. Next: %s.", self.number, decision.reason, decision.action)
        return decision

    def _evidence(
        self, notice: Notice | None, signalled: bool = False, fallback: Failure | None = None, saving: bool = False
    ) -> Evidence:
        records = rank_records(self.run, self.number)
        progress = read_progress(self.run, self.number)
        signals = {name for record in records for name in record.get("signals", ())}
        failure = first_failure(records) or fallback
        return Evidence(
            completed=any(record["event"] == "completed" for record in records),
            cancel_requested=self.run.submission_file(self.submission, "cancel").exists(),
            notice=notice,
            supervised=self.supervised,
            supervisor_signalled=signalled,
            rank_signal=max(signals, default=None),  # SIGUSR2 sorts last, and says the most
            failure=failure,
            # With the ranks still saving, the steps that they have done are about to count.
            made_progress=(progress.get("end_step" if saving else "saved_step") or 0) > progress.get("start_step", 0),
            node_can_be_spared=bool(
                self.allocation
                and failure
                and failure.node
                and failure.kind != "peer"
                and self.allocation.can_spare(failure.node)
            ),
            earlier=self.earlier,
            max_failures=self.max_failures,
        )

    def _requeue(self, decision: Decision, notice: Notice) -> Decision:
        """A busy or restarting controller gets more tries, and between them a `scancel` still wins."""
        assert self.allocation
        for tries_left in reversed(range(REQUEUE_TRIES)):
            try:
                if not notice.requeued:
                    self.allocation.requeue(decision.exclude)
                break
            except SlurmError as error:
                notice = self.allocation.notice()
                if notice.cause == "cancelled":
                    return Decision("cancel", "cancelled")
                if not notice.requeued and (error.is_refusal or not tries_left):
                    return Decision("stop", decision.reason, f"it could not be requeued: {error}")
                time.sleep(0 if notice.requeued else REQUEUE_PAUSE_SECONDS)
        return decision
