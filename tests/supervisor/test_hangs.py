"""Which rank a hang waits for, and what does and does not keep the watchdog quiet."""

import logging
import os
import signal
import threading
import time

import pytest
import torch

import launcher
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
    assert_same_bits(run, undisturbed(2))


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
