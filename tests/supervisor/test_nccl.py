"""NCCL's faults, in the words of torch's ProcessGroupNCCL.cpp and NCCLUtils.cpp. Only the last test needs a GPU."""

import os
import pickle
import signal
import sys

import pytest

import launcher
from launcher.runs.directory import Run
from launcher.supervisor.faults import HARDWARE
from launcher.supervisor.nccl import dump_flight_recorder, explain_abort, prepare_flight_recorder
from tests.support.runs import TOY
from tests.support.scripts import ending, start_run

ABORT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:1895] [PG ID 0 Rank 1] Process group watchdog thread terminated with exception: "
)
TIMEOUT = f"{ABORT}[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=6463, OpType=ALLREDUCE)"
REMOTE = (
    f"{ABORT}NCCL error: remote process exited or there was a network error, NCCL version 2.27.5\nncclRemoteError: "
)
SYSTEM = f"{ABORT}NCCL error: unhandled system error, NCCL version 2.27.5\nncclSystemError: System call failed."
ECC = f"{ABORT}CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be asynchronously reported"
STUCK = "[PG ID 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress"
TOLD = "[PG ID 0 Rank 1] Received a dump signal due to a collective timeout from  rank 3 and we will try our best"


@pytest.mark.parametrize(
    ("output", "kind", "hardware"),
    [
        (TIMEOUT, "peer", False),
        (REMOTE, "peer", False),
        (TOLD, "peer", False),
        (SYSTEM, "crashed", True),
        (f"{TOLD}\n{ECC}", "crashed", True),
        (f"{ABORT}CUDA error: device-side assert triggered", "crashed", False),
        (f"{ABORT}CUDA error: an illegal memory access was encountered", "crashed", False),
        (STUCK, "hung", True),
    ],
)
def test_a_rank_that_only_noticed_a_fault_is_not_blamed(output, kind, hardware):
    failure = explain_abort(-signal.SIGABRT, f"step 7\n{output}\nframe #0: c10::Error::Error\n")
    assert (failure.kind, failure.hardware) == (kind, hardware) and "frame" not in failure.message
    assert not explain_abort(-signal.SIGABRT, "double free") and not explain_abort(-signal.SIGKILL, output)


@pytest.mark.parametrize(
    ("message", "is_hardware"),
    [
        ("HIP error: an illegal memory access was encountered", False),
        ("NCCL error: unhandled cuda error\nCuda failure 700 'an illegal memory access was encountered'", False),
        ("CUDA error: misaligned address", False),
        ("CUDA error: uncorrectable NVLink error detected during the execution", True),
        ("CUDA unknown error - this may be due to an incorrectly set up environment", True),
        ("No CUDA GPUs are available", True),
        ("HIP error: out of memory", False),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
    ],
)
def test_errors_that_another_node_might_not_have(message, is_hardware):
    assert bool(HARDWARE.search(f"RuntimeError: {message}")) == is_hardware


ABORTING = """
import os, sys, time
if (rank := int(os.environ["RANK"])):
    time.sleep(0.5)
print(sys.argv[1 + rank], "frame #1\\n" * 2000, sep="\\n", flush=True)
os.abort()
"""


def test_the_blame_goes_to_the_rank_with_the_broken_gpu_though_it_aborts_last(run):
    words = (
        "--procs",
        2,
        "recovery.max_failures=1",
        "command.checkpoints=none",
        "--",
        sys.executable,
        "-c",
        ABORTING,
        REMOTE,
        ECC,
    )
    assert ending(start_run(run, *words))[0] == 1
    [attempt] = launcher.status(run)["attempts"]
    assert (attempt["reason"], attempt["failure"]["rank"]) == ("crashed", 1)
    assert "uncorrectable ECC" in attempt["failure"]["message"]


def test_a_hung_ranks_pipe_is_found_and_written_to(run, tmp_path, monkeypatch):
    """The test opens the pipe as torch would."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {})
    prepare_flight_recorder(Run(run))
    os.mkfifo(path := f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}0.pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        dump_flight_recorder(os.getpid())
        assert pipe.read(8)


@pytest.mark.gpu
@pytest.mark.real_gpu("NCCL's flight recorder")
def test_a_hang_on_a_gpu_leaves_nccls_flight_record(run, orders):
    orders.give("step-5", "hold")
    launcher.submit(TOY, {"recovery.hang_timeout": "20s"}, local=True, gpus=1, run_dir=run)
    assert [each["reason"] for each in launcher.status(run)["attempts"]] == ["hung", "completed"]
    assert "entries" in pickle.loads((run / "logs" / "nccl-rank-0").read_bytes())
