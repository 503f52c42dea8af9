"""The calls that a run makes to its file system and to SLURM's controller, with up to 1,024 ranks. It needs strace.

A real supervisor runs in a job of the test cluster, beside `status --watch`. The ranks and their keepers are threads
of one process that imports no torch. They go through launcher's own code for all that touches the run directory.

Each of three attempts waits 5 s for rank 0's address, beats for 5 s, and ends with a signal. Few cores stretch the
seconds of the largest size, which lowers its rates; a rank's own count does not depend on that.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.runs import make_run
from launcher.core.attempt import RankAttempt
from launcher.core.placement import Placement
from launcher.core.signals import StopSignals
from launcher.core.world import address_file, listen, wait_for_address
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.events import write_progress
from launcher.runs.files import write_json
from launcher.runs.heartbeat import Heartbeat
from launcher.slurm.allocation import SlurmAllocation
from launcher.slurm.status import status_of
from launcher.supervisor.claims import claim
from launcher.supervisor.keeper import Keeper
from launcher.supervisor.program import Program
from launcher.supervisor.supervisor import Supervisor
from tests.support.waiting import wait_until

SIZES = (64, 256, 1024)
ATTEMPTS = 3
WAIT_SECONDS, STEP_SECONDS = 5, 5  # for rank 0's address, and of training, in each attempt
PARTS = ("ranks", "supervisor", "status")
PROGRAM = Program(("true",))


def traced(log, *words, children=True):
    options = ["--follow-forks", "--seccomp-bpf"] if children else []
    return ["strace", *options, "--decode-fds=path", "--trace=%file,getdents64", "-o", str(log), sys.executable, *words]


def be_rank(run, rank, size, all_done):
    placement = Placement("slurm", rank, size)
    keeper, attempt = Keeper(PROGRAM, rank, "node"), RankAttempt(run, StopSignals(), placement)
    for _ in range(3):  # as often as a Job's rank does
        run.config(), run.code()
    if rank == 0:
        time.sleep(WAIT_SECONDS)
        server = listen("127.0.0.1")
        write_json(address_file(run, placement), [*server.getsockname(), ""], durable=False)
    wait_for_address(run, placement)
    attempt.check_identity()
    heartbeat = Heartbeat(run, hang_seconds=20 * 60)
    for step in range(STEP_SECONDS):
        heartbeat.beat()
        if rank == 0:
            write_progress(run, attempt.number, protocol.ProgressRecord(start_step=0, end_step=step, saved_step=step))
        time.sleep(1)
    all_done.wait()
    keeper._record(protocol.Signalled(signals=[signal.SIGTERM.name]))
    attempt.record(protocol.Completed() if attempt.number == ATTEMPTS else protocol.Stopped())
    keeper._conclude(0)


def be_ranks(run, size):
    all_done = threading.Barrier(size)
    threads = [threading.Thread(target=be_rank, args=(run, rank, size, all_done)) for rank in range(size)]
    for thread in threads:
        thread.start()


class StandInRanks:
    def __init__(self, run, size):
        self.run, self.size = run, size

    def start(self, program, environment):
        log = self.run.path.with_name(f"ranks-{environment[protocol.ATTEMPT]}.trace")
        command = traced(log, "-m", "benchmarks.scale", "ranks", self.run.path, str(self.size))
        return [subprocess.Popen(command, env=os.environ | environment)]

    def kill(self, process):
        process.kill()


def supervise(run, size):
    allocation = SlurmAllocation()
    submission = claim(status_of(run), "slurm", allocation.job_id)
    assert Supervisor(run, submission, PROGRAM, StandInRanks(run, size), allocation)().action == "finish"


def count(folder, part):
    """Calls that name the run directory, and entries that listings of it return."""
    lines = [line for log in folder.glob(f"{part}*.trace") for line in log.read_text().splitlines()]
    calls, entries, listing = 0, 0, set()
    for line in lines:
        thread, is_ours = re.match(r"\d*", line)[0], f"{folder}/run" in line and "execve" not in line
        calls += is_ours
        if is_ours and "getdents64(" in line:
            listing.add(thread)
        if thread in listing and (found := re.search(r"/\* (\d+) entries", line)):  # strace may split a call in two
            entries += int(found[1])
            listing.remove(thread)
    return calls, entries


def measure(cluster, folder, size):
    run = Run(make_run(folder / "run", job="none:None"))
    command = traced(folder / "supervisor.trace", "-m", "benchmarks.scale", "supervise", run.path, size, children=False)
    cluster("sdiag", "--reset")
    cluster("sbatch", f"--output={folder}/job.out", f"--wrap={' '.join(map(str, command))}")
    wait_until(run.attempt_file(1).exists, "the job")
    start = time.monotonic()
    cluster(*traced(folder / "status.trace", "-m", "launcher", "status", run.path, "--watch"))
    seconds = time.monotonic() - start
    assert len(status_of(run).history.attempts) == ATTEMPTS and status_of(run).state == "completed"
    asked = sum(map(int, re.findall(r"REQUEST_(?:JOB|NODE|PARTITION)_\w*INFO.*? count:(\d+)", cluster("sdiag"))))
    counts = {part: count(folder, part) for part in PARTS}
    rates = [f"{calls / seconds:,.0f} / {entries / seconds:,.0f}" for calls, entries in counts.values()]
    of_a_rank = " / ".join(f"{each / size / ATTEMPTS:.0f}" for each in counts["ranks"])
    return f"{size:,}", f"{seconds:.0f}", *rates, of_a_rank, asked


def main():
    from benchmarks.measure import print_table  # imports torch
    from tests.support.cluster import Cluster

    rows = []
    with Cluster() as cluster:
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(measure(cluster, Path(folder), size))
    columns = ("size", "seconds", *(f"{part}, a second" for part in PARTS), "a rank, an attempt", "controller, in all")
    print_table("file system calls / entries listed", columns, rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        {"ranks": be_ranks, "supervise": supervise}[sys.argv[1]](Run(Path(sys.argv[2])), int(sys.argv[3]))
