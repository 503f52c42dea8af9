"""Drives slurm/testcluster."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import has_ended, wait_until

SCRIPT = Path(__file__).parents[2] / "slurm" / "testcluster"
INSTALL_HINT = (
    "SLURM is not installed. On Debian or Ubuntu: "
    "sudo apt-get install slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge"
)


def user_signal_option():
    """The slurm.conf line with which a preemption sends the job's own warning signal. 23.02 renamed it."""
    slurmd = shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin")  # scontrol would want a config first
    version = subprocess.check_output([slurmd, "-V"], text=True).split()[1]
    return "PreemptParameters=send_user_signal" if version >= "23" else "SlurmctldParameters=preempt_send_user_signal"


@contextmanager
def cluster_with(*lines):
    """A cluster of the caller's own with more lines in slurm.conf. Meanwhile the environment points at it."""
    with Cluster("\n".join(lines)) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        yield cluster


class Cluster:
    def __init__(self, extra_conf=""):
        self.extra_conf = extra_conf
        self.dead_nodes = set()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # pytest's own paths are too long for a socket
        environment = os.environ | {"TESTCLUSTER_CONF": self.extra_conf}
        exports = subprocess.check_output([SCRIPT, "up", self.folder], text=True, env=environment)
        self.environment = dict(shlex.split(line)[1].split("=", 1) for line in exports.splitlines())
        return self

    def __exit__(self, *error):
        subprocess.run([SCRIPT, "down", self.folder], check=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __call__(self, *words, check=True):
        done = subprocess.run(list(map(str, words)), env=os.environ | self.environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def torchrun(self, nodes, *words, cwd):
        """Runs a script without launcher, with a rank and a GPU on each node."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        command = ["sh", "-c", 'exec python -m torch.distributed.run --node-rank=$SLURM_NODEID "$@"', "sh", *place]
        self("srun", f"--nodes={nodes}", "--gpus-per-node=1", "--kill-on-bad-exit", f"--chdir={cwd}", *command, *words)

    def job(self, job_id, field):
        words = self("scontrol", "show", "job", job_id).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{field}="))

    def preempt(self):
        """Takes all nodes for a moment, with a job of a higher tier."""
        urgent = ("--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--parsable")
        return self("sbatch", *urgent, "--wrap=true")

    @contextmanager
    def controller_down(self):
        controller = psutil.Process(int((self.folder / "run" / "slurmctld.pid").read_text()))
        controller.terminate()
        wait_until(lambda: has_ended(controller), "its end")
        try:
            yield
        finally:
            subprocess.run([SCRIPT, "start", "slurmctld", self.folder], check=True)

    def kill_node(self, name):
        """Ends the node's slurmd and everything that runs on it, as a power cut would."""
        victims = [psutil.Process(int((self.folder / "run" / f"{name}.pid").read_text()))]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                if (
                    variables.get("SLURM_CONF") == self.environment["SLURM_CONF"]
                    and variables.get("SLURMD_NODENAME") == name
                ):
                    victims += [*[up for up in process.parents() if up.name() == "slurmstepd"], process]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for victim in victims:
                with suppress(psutil.Error):
                    act(victim)
        self.dead_nodes.add(name)

    def revive_nodes(self):
        while self.dead_nodes:
            subprocess.run([SCRIPT, "start", self.dead_nodes.pop(), self.folder], check=True)

    def reset(self):
        self.revive_nodes()

        def is_idle():
            self("scancel", "--me", check=False)
            self("scontrol", "update", "NodeName=n[1-3]", "State=RESUME", check=False)
            return not self("squeue", "--noheader") and self("sinfo", "-h", "-p", "main", "-o", "%D %t") == "3 idle"

        wait_until(is_idle, "an idle cluster", pause=0.3)
