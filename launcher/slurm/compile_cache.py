"""Keeps torch.compile's cache in the run directory, since a requeue loses the one in a node's /tmp."""

import fcntl
import os
import re
import shlex
import tempfile
import zlib
from pathlib import Path

from launcher.runs.directory import COMPILE_CACHE, Run

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"  # Triton's cache goes below it, unless TRITON_CACHE_DIR is set


def use_the_runs_cache(run: Run, node_rank: int) -> None:
    """Each of a job's nodes has its own folder, as torch's caches are not safe for several hosts at once."""
    if VARIABLE not in os.environ and _can_hold_a_cache(run):
        os.environ[VARIABLE] = str(run.compile_cache / f"node-{node_rank}-{_processor():08x}")


def is_set_by_others() -> bool:
    """Whether the variable only passes for the user's choice. Importing torch's compiler sets it, as does a run."""
    folder = Path(os.environ.get(VARIABLE, ""))
    is_torchs = folder.parent == Path(tempfile.gettempdir()) and folder.name.startswith("torchinductor_")
    return is_torchs or folder.parent.name == COMPILE_CACHE


def _can_hold_a_cache(run: Run) -> bool:
    """torch puts the path into commands unquoted, loads libraries from it, and locks files there."""
    try:
        with open(run.first_config, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return shlex.quote(str(run.path)) == str(run.path) and not os.statvfs(run.path).f_flag & os.ST_NOEXEC
    except OSError:
        return False


def _processor() -> int:
    """torch compiles for this very processor, and its keys tell only a few kinds apart."""
    features = re.search(rb"^(flags|Features).*", Path("/proc/cpuinfo").read_bytes(), re.MULTILINE)
    return zlib.crc32(features[0] if features else b"")
