"""Which rank a hang waits for, and what does and does not keep the watchdog quiet."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import launcher
from launcher.core.hangs import is_compiling
from launcher.runs.protocol import Stalled
from launcher.supervisor.faults import describe_hang
from tests.support.runs import assert_same_bits, attempts, make_run, start_cli
from tests.support.scripts import ending
from tests.support.toy import Toy
from tests.support.training import named
from tests.support.waiting import wait_until

NODES = ["a", "a", "b", "b"]


def waiting(rank):
    return Stalled(rank=rank, node=NODES[rank], place="graph.py:1", waits_for_others=True, nodes=NODES)


def busy(rank):
    return Stalled(rank=rank, node=NODES[rank], place="job.py:7")


@pytest.mark.parametrize(
    ("answers", "blamed", "words"),
    [
        ([*map(waiting, (0, 1, 3)), busy(2)], (2, "b"), "rank 2 on b, which was at job.py:7."),
        ([*map(waiting, (0, 1))], (2, "b"), "rank 2 on b, which gave no answer, and for rank 3 on b"),
        ([*map(waiting, (0, 3)), busy(1), busy(2)], (1, None), "rank 1 on a"),
        ([busy(1), *map(waiting, range(4))], (None, None), ""),
        ([*map(busy, range(4))], (None, None), ""),
    ],
)
def test_the_ranks_that_wait_are_not_blamed(answers, blamed, words):
    failure = describe_hang("No progress.", answers, 4)
    assert (failure.rank, failure.node) == blamed and words in failure.message
    assert failure.hardware == (failure.node is not None)


class Retries(Toy):
    """In its first attempt, its last rank retries for ever after step 6, and a thread logs all along."""

    def forward(self, batch):
        log = logging.getLogger("retries")

        def retry():
            while True:
                log.info("Trying again.")
                time.sleep(0.2)

        if self.progress.step == 6 and (os.environ["LAUNCHER_ATTEMPT"], os.environ["LAUNCHER_RANK"]) == ("1", "1"):
            threading.Thread(target=retry, daemon=True).start()
            retry()
        return super().forward(batch)


@pytest.mark.slow
def test_a_rank_that_logs_its_retries_trips_the_watchdog_is_named_and_costs_no_step(run, undisturbed):
    settings = {"job": named(Retries), "resources.procs": 2, "recovery.hang_timeout": "8s"}
    assert ending(start_cli("resume", make_run(run, settings)))[0] == 0
    assert attempts(run) == [(0, 6, "hung"), (6, 12, "completed")]
    failure = launcher.status(run)["attempts"][0]["failure"]
    assert (failure["rank"], failure["node"]) == (1, os.uname().nodename)
    assert "waited for rank 1 on" in failure["message"] and "which was at test_hangs.py:" in failure["message"]
    log = (run / "logs" / "rank-1.log").read_text()
    assert log.count(" in retry\n") == 1  # the main thread's alone, since reading the others' is not safe
    assert_same_bits(run, undisturbed(2))


RESTLESS = """
import gc, random, threading, time
from launcher.supervisor.probes import places_in, scratch_file

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def descend_widely(depth, a=1, b=2, c=3):
    return descend_widely(depth - 1) if depth else time.sleep(0)

def look():
    with scratch_file() as scratch:
        found.extend(places_in(main, scratch) for _ in range(100))

main, found = threading.get_ident(), []
gc.freeze()
gc.set_threshold(2)
gc.callbacks.append(lambda *_: threading.get_ident() == main or time.sleep(1e-5))  # as a finalizer may
(thread := threading.Thread(target=look)).start()
while thread.is_alive():
    random.choice([descend, descend_widely])(random.randrange(300))
assert len(found) == 100 and all(found) and {(__file__, 6), (__file__, 9)} & {places[0] for places in found}
"""


@pytest.mark.slow
def test_a_thread_that_runs_on_while_its_stack_is_read_comes_to_no_harm(tmp_path):
    (script := tmp_path / 'données "λ".py').write_text(RESTLESS)
    subprocess.run([sys.executable, script], check=True)


def test_torch_tells_when_it_compiles_either_pass():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    seen = []

    def note(graph, inputs):
        seen.append(is_compiling())
        return make_boxed_func(graph)

    loss = torch.compile(torch.sin, backend=aot_autograd(fw_compiler=note))(torch.ones((), requires_grad=True))
    seen.append(is_compiling())
    loss.backward()
    assert seen == [True, False, True]


class CompilesSlowly(Toy):
    def forward(self, batch):
        if self.progress.step == 2:
            torch.compile(lambda x: x + 1, backend=lambda graph, inputs: time.sleep(10) or graph)(batch["x"])
        return super().forward(batch)


@pytest.mark.slow
@pytest.mark.long
def test_a_compile_that_outlasts_the_watchdogs_patience_is_no_hang(run):
    settings = {"job": named(CompilesSlowly), "recovery.hang_timeout": "6s", "train.steps": 3}
    assert ending(start_cli("resume", make_run(run, settings)))[0] == 0
    assert attempts(run) == [(0, 3, "completed")]


@pytest.mark.slow
def test_a_stop_that_finds_a_long_step_saves_the_one_before(run, orders):
    orders.give("step-6", "hold")
    command = start_cli("resume", make_run(run, {"recovery.checkpoints": False}))
    rank = orders.arrival("step-6")
    command.terminate()
    wait_until((run / "checkpoints" / "step-000000006.pt").exists, "the save")
    os.kill(rank, signal.SIGKILL)
    assert ending(command)[0] == 75 and launcher.status(run)["step"] == 6
