"""Ranks on GPUs send Python objects over gloo, which by itself listens where the host's name points."""

import shlex
import sys

import pytest

import launcher
from tests.slurm.test_hosts import hosts  # noqa: F401
from tests.support.runs import TOY, attempts, wait_for_state

pytestmark = [pytest.mark.slurm, pytest.mark.hosts]

AS_LOCALHOST = "import os, socket, sys; socket.sethostname('localhost'); os.execv(sys.argv[1], sys.argv[1:])"


def test_ranks_meet_though_each_hosts_name_points_at_its_loopback(hosts, run, monkeypatch):  # noqa: F811
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    renamed = ["unshare", "--map-current-user", "--keep-caps", "--uts", sys.executable, "-c", AS_LOCALHOST]
    settings = {"slurm.python": shlex.join([*renamed, sys.executable]), "recovery.max_failures": 1}
    launcher.submit(TOY, settings, run_dir=run, nodes=2)
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 12, "completed")]
