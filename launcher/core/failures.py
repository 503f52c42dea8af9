"""Describes an exception for the supervisor, which decides from that what follows."""

import shutil
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from launcher.errors import Diverged, UserError
from launcher.runs.directory import Run
from launcher.runs.files import is_disk_full, with_causes
from launcher.runs.protocol import Failure
from launcher.slurm.environment import node_name
from launcher.supervisor.faults import HARDWARE, LOST_PEER

FULL_BYTES = 2**20


class RanksApart(RuntimeError):
    """Another rank has left the loop. If it has failed, its failure is the cause."""


def describe_failure(error: BaseException, run: Run, rank: int, step: int | None) -> Failure:
    full = _full_disk(error, run) if is_disk_full(error) else None
    if full and full.is_relative_to(run.path):
        message = (
            f"The disk or quota that holds {run.path} is full. Earlier checkpoints are whole: free space and resume."
        )
        return Failure("error", message, rank, node_name(), step)
    if isinstance(error, UserError):
        return Failure("error", str(error), rank, node_name(), step, has_diverged=isinstance(error, Diverged))
    message = f"{type(error).__name__}: {error}"
    if full:
        message = f"The disk or quota that holds {full} is full ({message})"
    if isinstance(error, SystemExit):
        message = f"The job called sys.exit({error.code!r}) before the run had ended. A callback can call finish()."
    if isinstance(error, FileNotFoundError) and str(run.code()) in str(error):
        message += ". The run's copy of the code lacks that file: pass its path in params."
    distributed = "gloo" in message or type(error).__module__.startswith("torch.distributed")
    kind = "peer" if isinstance(error, RanksApart) or (distributed and LOST_PEER.search(message)) else "crashed"
    # The frames above the job's own code are ours and torch's; the log keeps them.
    own = error.__traceback__
    while own and not own.tb_frame.f_code.co_filename.startswith(str(run.code())):
        own = own.tb_next
    text = "".join(traceback.format_exception(type(error), error, own or error.__traceback__))
    is_hardware = bool(full or HARDWARE.search(message))
    return Failure(kind, message[:2000], rank, node_name(), step, text[-16_000:], is_hardware)


def _full_disk(error: BaseException, run: Run) -> Path:
    """A path on the disk that is full. A failed write names none, so then the node's own folders are looked at."""
    for each in with_causes(error):
        if isinstance(name := getattr(each, "filename", None), str | Path):
            return Path(name).resolve()
    for folder in (run.path, Path(tempfile.tempdir or "/tmp"), Path("/dev/shm")):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < FULL_BYTES:
                return folder
    return run.path
