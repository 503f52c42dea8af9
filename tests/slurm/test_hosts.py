"""`make test-hosts`: each node is a host of its own, and one of them loses its link in the middle of a step."""

import os
import subprocess
from contextlib import contextmanager

import psutil
import pytest

import launcher
from tests.support.cluster import cluster_with
from tests.support.runs import TOY, assert_same_bits, processes_of, wait_for_state
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.hosts]


@pytest.fixture
def hosts():
    if "TESTCLUSTER_HOSTS" not in os.environ:
        pytest.skip("it runs under slurm/testhosts")
    with cluster_with() as cluster:
        yield cluster


@contextmanager
def link_cut(node):
    subprocess.run(["ip", "link", "set", node, "nomaster"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", node, "master", "switch"], check=True)


def hold_in_a_step(run, orders, node, *overrides, nodes):
    """Nothing names a network interface, as at most sites."""
    orders.give("step-5", "hold", node=node)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GLOO_SOCKET_IFNAME")
        launcher.submit(TOY, overrides, run_dir=run, nodes=nodes)
    assert os.stat(f"/proc/{orders.arrival('step-5')}/ns/net").st_ino == os.stat(f"/run/netns/{node}").st_ino


def assert_nothing_was_lost(run, node, reference):
    status = wait_for_state(run, "completed")
    assert_same_bits(run, reference)
    first, *_, last = status["attempts"]
    assert last["start_step"] == 5 and not any(each["lost_steps"] for each in status["attempts"]), status
    assert node in " ".join([*first["notes"], (first["failure"] or {}).get("node") or ""]), status


@pytest.mark.parametrize("node", ["n2", "n1"])
def test_slurm_gives_the_node_up_and_the_run_moves_on_without_it(hosts, run, orders, undisturbed, node):
    """n1 has the supervisor. What runs on the lost node lives on, and still sees the run directory."""
    hold_in_a_step(run, orders, node, nodes=2)
    with link_cut(node):
        orders.release("step-5")
        assert_nothing_was_lost(run, node, undisturbed(2))
        if node == "n1":
            wait_until(lambda: not supervisors_of(run), "the old supervisor to leave")
    wait_until(lambda: not processes_of(run), "the lost node's ranks to end")
    assert launcher.status(run)["state"] == "completed"


def supervisors_of(run):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if {"launcher.slurm", str(run / "slurm")} <= set(each.info["cmdline"] or ())]


def test_the_watchdog_is_first_and_the_link_comes_back(hosts, run, orders, undisturbed):
    hold_in_a_step(run, orders, "n3", "recovery.hang_timeout=5s", nodes=3)
    with link_cut("n3"):
        orders.release("step-5")
        wait_until(lambda: launcher.status(run)["attempts"][0]["reason"], "the attempt to end")
    assert_nothing_was_lost(run, "n3", undisturbed(3))
