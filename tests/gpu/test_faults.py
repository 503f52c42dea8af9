"""Faults that give no notice, under NCCL, where a survivor's collective never ends and raises nothing."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch

import launcher
from tests.support.ranks import complete_on_ranks
from tests.support.runs import LINE, assert_same_bits, attempts, make_run, processes_of, start_cli
from tests.support.scripts import ending
from tests.support.toy import Toy
from tests.support.training import named
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.two_gpus]

POOL_SIZE = 32  # torch's streams of one priority


class Survivor(Toy):
    """The toy with state of its own on each GPU. It leaves torch's pool where the next stream is the first, NCCL's."""

    centre = None
    parameter_groups = launcher.Job.parameter_groups

    def forward(self, batch):
        for _ in range(POOL_SIZE):
            if torch.cuda.Stream().stream_id == POOL_SIZE:
                break
        output = super().forward(batch)
        if self.training:
            mean = output.predictions.detach().mean()
            self.centre = mean if self.centre is None else 0.5 * (self.centre + mean)
            output.losses["centre"] = (output.predictions - self.centre).square().mean()
        return output

    def get_extra_state(self):
        return {"centre": self.centre}

    def set_extra_state(self, state):
        self.centre = state["centre"]


SETTINGS = {
    "job": named(Survivor),
    "params.width": 600,  # for tensors of over a megabyte
    "optimizers.default.lr": 1e-3,
    "resources.gpus": 2,
    "train.deterministic": True,
    "train.steps": 12,
    "callbacks": [{"name": "ema", "decay": 0.9}],
    "log.every_steps": 3,
    "validation.every_steps": 100,
    "recovery.checkpoints": False,
}


@contextmanager
def held_at(point, run, settings, orders):
    """Starts the run, and gives the process id of the rank that holds at the point. On leaving, the run completes."""
    command = start_cli("resume", make_run(run, settings, LINE))
    try:
        wait_until(lambda: (orders.folder / f"{point}.arrived").exists() or command.poll() is not None, point)
        if command.poll() is None:
            yield orders.arrival(point)
        code, output = ending(command)
        assert code == 0, output
    finally:
        for process in (command, *processes_of(run)):
            process.kill()


def assert_nothing_was_lost(run, settings, steps, gpus):
    assert [end for _, end, _ in attempts(run)] == [start for start, *_ in attempts(run)[1:]] + [12] == [*steps, 12]
    assert not list(map(str, gpus.events("lazy-load")))  # on a GPU, that launch may wait for the stuck collective
    assert_same_bits(run, complete_on_ranks(make_run(run.with_name("straight"), settings, LINE), 2))


# AdamW's update is queued behind the collective. Before SGD's, the host reads the step's numbers.
CASES = pytest.mark.parametrize(("rank", "optimizer"), [(1, "adamw"), pytest.param(0, "sgd", marks=pytest.mark.long)])


@CASES
def test_a_kill_an_exception_and_a_hang_cost_no_step(run, orders, standin_control, rank, optimizer):
    settings = SETTINGS | {"optimizers.default.name": optimizer} | {"recovery.hang_timeout": "10s"}
    orders.give("step-4", "die", 1 - rank)
    orders.give("step-7", "raise", rank)
    orders.give("step-10", "hold", rank)
    with held_at("step-10", run, settings, orders):
        standin_control.stall()
    killed, raised, hung, _ = (each["failure"] for each in launcher.status(run)["attempts"])
    assert [each["rank"] for each in (killed, raised, hung)] == [1 - rank, rank, rank]
    assert f"waited for rank {rank} on" in hung["message"]
    assert_nothing_was_lost(run, settings, [4, 7, 10], standin_control)


@CASES
def test_a_lost_node_costs_no_step_though_nccls_watchdog_is_quick(run, orders, standin, monkeypatch, rank, optimizer):
    """Nothing records the lost rank's end, so only NCCL knows of it."""
    monkeypatch.setenv("STANDIN_WATCHDOG", "0")
    settings = SETTINGS | {"optimizers.default.name": optimizer}
    orders.give("step-6", "hold", rank)
    with held_at("step-6", run, settings, orders) as lost:
        os.kill(lost, signal.SIGSTOP)
        standin.cut_network()
    assert_nothing_was_lost(run, settings, [6], standin)


def test_the_users_own_choice_for_nccls_watchdog_holds(run, standin, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    complete_on_ranks(make_run(run, {"train.steps": 1}), 2)
    assert [event.what for event in standin.events("watchdog")] == ["3"] * 2
