import pytest
from msgspec.structs import replace

from launcher.runs.history import Attempt
from launcher.runs.protocol import Failure
from launcher.supervisor.allocation import Notice
from launcher.supervisor.decision import Evidence, decide
from launcher.supervisor.faults import OUT_OF_MEMORY

RUNNING = Notice()
BUG = Failure("crashed", "ValueError: bad shape at 0x7f01", rank=1, node="n2", step=7)
ECC = Failure("crashed", "RuntimeError: CUDA error: ECC", rank=1, node="n2", step=7, hardware=True)
AT_START = Failure("crashed", "RuntimeError: CUDA error: busy", rank=0, node="n1", hardware=True)
EXIT = Failure("crashed", "The command exited with code 1: boom", rank=0, node="n1", traceback="epoch 2")
KILL = Failure("killed", "SIGKILL", rank=1, node="n2")
NO_MEMORY = replace(KILL, message=OUT_OF_MEMORY)
LATE = Failure("hung", "the others waited for it", rank=1, node="n2", hardware=True)
SPARE = {"notice": RUNNING, "node_can_be_spared": True}


def after(*failures, saved=0, **changes):
    return tuple(
        Attempt(1, start_step=0, saved_step=saved, reason=failure.kind, failure=replace(failure, **changes))
        for failure in failures
    )


def timed_out(times, saved):
    return (Attempt(1, start_step=0, saved_step=saved, reason="time_limit"),) * times


def crawled(times, seconds=5.0):
    progress = {"start_step": 0, "saved_step": 2, "only_for_recovery": True, "seconds": {"compute": seconds}}
    return (Attempt(1, reason="killed", failure=KILL, **progress),) * times


RESCUED = {"failure": KILL, "made_progress": True, "progress_is_slight": True}
UNSEEN = {"reports_no_steps": True, "progress_shows_later": True}
STARTS_OVER = UNSEEN | {"starts_over": True}
PREEMPTED = (Attempt(1, reason="preempted"),)

TABLE = [
    ("restart killed", Evidence(**RESCUED, earlier=crawled(13))),
    ("fail killed", Evidence(**RESCUED, earlier=crawled(14))),
    ("fail killed", Evidence(failure=KILL, earlier=crawled(14))),
    ("restart killed", Evidence(failure=KILL, made_progress=True, earlier=crawled(14))),
    ("restart killed", Evidence(**RESCUED, earlier=crawled(13) + after(KILL, saved=3) + crawled(13))),
    ("restart killed", Evidence(**RESCUED, earlier=crawled(100, seconds=3600))),
    ("finish completed", Evidence(completed=True, notice=Notice("preempted"), cancel_requested=True)),
    ("cancel cancelled", Evidence(notice=Notice("cancelled"), warned=True, failure=BUG)),
    ("cancel cancelled", Evidence(notice=Notice("preempted"), cancel_requested=True)),
    ("requeue preempted", Evidence(notice=Notice("preempted"), failure=KILL, earlier=after(*[KILL] * 9))),
    ("requeue requeued", Evidence(notice=Notice("requeued", True), supervisor_signalled=True)),
    ("requeue node_failure", Evidence(notice=Notice("node_failure", True))),
    ("fail node_failure", Evidence(notice=Notice("node_failure", True), earlier=(Attempt(1),) * 4)),
    ("requeue time_limit", Evidence(notice=Notice("time_limit"), supervisor_signalled=True)),
    ("requeue time_limit", Evidence(notice=RUNNING, warned=True, supervised=False)),
    ("requeue time_limit", Evidence(notice=RUNNING, warned=True, earlier=timed_out(100, saved=5))),
    (
        "requeue time_limit",
        Evidence(notice=RUNNING, warned=True, earlier=timed_out(4, 0), made_progress=True),
    ),
    ("fail time_limit", Evidence(notice=RUNNING, warned=True, earlier=timed_out(4, saved=0))),
    ("stop signal", Evidence(supervisor_signalled=True, failure=KILL)),
    ("stop signal", Evidence(notice=RUNNING, supervisor_signalled=True)),
    ("stop signal", Evidence(warned=True)),
    ("stop signal", Evidence(notice=RUNNING, supervised=False)),
    ("restart signal", Evidence(notice=RUNNING)),
    ("fail error", Evidence(notice=Notice("preempted"), failure=Failure("error", "bad data"))),
    ("restart crashed", Evidence(notice=RUNNING, failure=BUG)),
    ("requeue crashed", Evidence(notice=RUNNING, failure=BUG, warned=True)),
    ("fail crashed", Evidence(failure=BUG, supervised=False)),
    ("fail crashed", Evidence(failure=BUG, earlier=after(BUG, message="ValueError: bad shape at 0x55aa"))),
    ("fail crashed", Evidence(notice=RUNNING, failure=BUG, earlier=after(BUG), node_can_be_spared=True)),
    ("restart crashed", Evidence(failure=BUG, earlier=after(BUG, step=6))),
    ("restart crashed", Evidence(failure=BUG, earlier=after(BUG, message="KeyError: x"))),
    ("requeue crashed n2", Evidence(notice=RUNNING, failure=ECC, earlier=after(ECC), node_can_be_spared=True)),
    ("fail crashed", Evidence(notice=RUNNING, failure=ECC, earlier=after(ECC))),
    ("fail crashed", Evidence(notice=RUNNING, failure=ECC, earlier=after(ECC, node="n1"), node_can_be_spared=True)),
    ("restart killed", Evidence(notice=RUNNING, failure=KILL, earlier=after(KILL), node_can_be_spared=True)),
    ("requeue killed n2", Evidence(notice=RUNNING, failure=KILL, earlier=after(KILL, KILL), node_can_be_spared=True)),
    ("restart killed", Evidence(failure=KILL, earlier=after(*[KILL] * 9, saved=3), **SPARE)),
    ("restart killed", Evidence(failure=KILL, earlier=after(KILL, KILL), made_progress=True, **SPARE)),
    ("restart killed", Evidence(failure=KILL, earlier=after(KILL, KILL) + after(KILL, node="n1"), **SPARE)),
    ("restart killed", Evidence(failure=NO_MEMORY, earlier=after(NO_MEMORY, NO_MEMORY), **SPARE)),
    ("restart crashed", Evidence(failure=BUG, earlier=after(BUG, step=1) + after(BUG, step=2), **SPARE)),
    ("requeue hung n2", Evidence(failure=LATE, earlier=after(LATE, ECC, saved=3), made_progress=True, **SPARE)),
    ("restart hung", Evidence(failure=LATE, earlier=after(LATE, KILL, saved=3), **SPARE)),
    ("restart hung", Evidence(failure=LATE, earlier=after(LATE, LATE, saved=3, node="n1"), **SPARE)),
    ("restart killed", Evidence(failure=KILL, earlier=after(LATE, LATE, LATE, saved=3), **SPARE)),
    ("restart killed", Evidence(failure=KILL, earlier=after(*[KILL] * 20, saved=3))),
    ("fail killed", Evidence(failure=KILL, earlier=after(*[KILL] * 4))),
    ("restart crashed", Evidence(failure=AT_START, earlier=after(AT_START) + timed_out(1, saved=50_000))),
    ("fail crashed", Evidence(failure=AT_START, earlier=timed_out(1, saved=50_000) + after(AT_START))),
    ("fail crashed", Evidence(failure=BUG, earlier=after(BUG, saved=4))),
    ("restart crashed", Evidence(failure=AT_START, earlier=after(AT_START), made_progress=True)),
    ("fail crashed", Evidence(failure=EXIT, earlier=after(EXIT), **UNSEEN)),
    ("restart crashed", Evidence(failure=EXIT, earlier=after(EXIT, traceback="epoch 1"), **UNSEEN)),
    ("restart killed", Evidence(failure=KILL, earlier=after(*[KILL] * 18, saved=1), **UNSEEN)),
    ("fail killed", Evidence(failure=KILL, earlier=after(*[KILL] * 19, saved=1), **UNSEEN)),
    ("restart killed", Evidence(failure=KILL, max_failures=1, **UNSEEN)),
    ("fail killed", Evidence(failure=KILL, earlier=after(KILL), max_failures=1, **UNSEEN)),
    ("requeue time_limit", Evidence(notice=RUNNING, warned=True, earlier=after(*[KILL] * 4), **STARTS_OVER)),
    ("fail time_limit", Evidence(notice=RUNNING, warned=True, earlier=timed_out(1, saved=0), **STARTS_OVER)),
    ("requeue preempted", Evidence(notice=Notice("preempted"), earlier=PREEMPTED * 4, **STARTS_OVER)),
    ("fail preempted", Evidence(notice=Notice("preempted"), earlier=PREEMPTED * 5, **STARTS_OVER)),
    ("fail preempted", Evidence(notice=Notice("preempted"), failure=KILL, earlier=PREEMPTED * 5, **STARTS_OVER)),
    ("requeue preempted", Evidence(notice=Notice("preempted"), earlier=PREEMPTED * 50, **UNSEEN)),
    ("restart hung", Evidence(failure=Failure("hung", "no progress"))),
]


@pytest.mark.parametrize(("expected", "evidence"), TABLE)
def test_decision(expected, evidence):
    decision = decide(evidence)
    assert " ".join(filter(None, (decision.action, decision.reason, decision.exclude))) == expected
