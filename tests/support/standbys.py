"""An installed `torch` with only what a standby looks at, so that its rules can be tried in a moment."""

import json
from contextlib import suppress

import psutil

from tests.support.runs import processes_of
from tests.support.scripts import write_files
from tests.support.waiting import wait_until

LIBRARIES = {
    "torch/__init__.py": """
import os, time
from . import cuda, distributed, optim
time = time.time()
threads = os.environ.get("OMP_NUM_THREADS")
weight = b"x" * int(os.environ.get("TORCH_MEGABYTES", 0)) * 2**20
manual_seed = "plain"
""",
    "torch/cuda/__init__.py": "def is_available(): return False",
    "torch/distributed.py": "is_available = is_initialized = get_world_size = lambda: 1",
    "torch/_dynamo.py": """
import colorsys, os, tempfile, time, torch
tempfile.gettempdir()  # which writes a file there, and removes it
time = time.time()
is_off = os.environ.get("COMPILER_OFF")
os.environ.setdefault("COMPILER_CACHE", "default")
torch.manual_seed = "wrapped"
""",
    "torch/optim/__init__.py": "from .optimizer import step",
    "torch/optim/optimizer.py": """
hooks = []
register_optimizer_step_pre_hook = hooks.append
def step():
    import torch._dynamo
    for hook in hooks:
        hook()
""",
}


def install_libraries(folder, **more):
    """Returns the folder for the PYTHONPATH."""
    write_files(folder / "site-packages", LIBRARIES | {f"{name}.py": text for name, text in more.items()})
    return folder / "site-packages"


def standbys_of(run):
    found = []
    for process in processes_of(run):
        with suppress(psutil.Error):
            found += [process] * (process.name() == "standby")
    return found


def await_standbys(run, count):
    return wait_until(lambda: len(found := standbys_of(run)) == count and found, f"{count} standbys")


def start_of(folder, attempt, rank=0):
    wait_until((path := folder / f"start-{attempt}-{rank}").exists, f"attempt {attempt}")
    return json.loads(path.read_text())


# It works until the file `end` exists, and takes `grow` as an order to fill that many MB.
SCRIPT = """
import json, os, sys, time
import torch

rank, attempt = os.environ.get("RANK", "0"), os.environ["LAUNCHER_ATTEMPT"]
torch.optim.step()
adjustment = open("/proc/self/oom_score_adj").read()
with open("partial" + rank, "w") as file:
    json.dump({"pid": os.getpid(), "words": sys.argv, "adjustment": adjustment, **os.environ}, file)
os.replace("partial" + rank, f"start-{attempt}-{rank}")
held = b""
while not os.path.exists("end"):
    if os.path.exists("grow") and not held:
        held = b"x" * int(open("grow").read() or 0) * 2**20
    time.sleep(0.05)
"""
