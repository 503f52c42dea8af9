"""Describes an exception for the supervisor, which decides from that what follows."""

import traceback

from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import is_disk_full
from launcher.runs.protocol import Failure
from launcher.slurm.environment import node_name
from launcher.supervisor.faults import HARDWARE, LOST_PEER


class RanksApart(RuntimeError):
    """Another rank has left the loop. If it has failed, its failure is the cause."""


def describe_failure(error: BaseException, run: Run, rank: int, step: int | None) -> Failure:
    if is_disk_full(error):
        message = (
            f"The disk or quota that holds {run.path} is full. Earlier checkpoints are whole: free space and resume."
        )
        return Failure("error", message, rank, node_name(), step)
    if isinstance(error, UserError):
        return Failure("error", str(error), rank, node_name(), step)
    message = f"{type(error).__name__}: {error}"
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
    return Failure(kind, message[:2000], rank, node_name(), step, text[-16_000:], bool(HARDWARE.search(message)))
