"""What a run's processes tell each other: variables, signals, exit codes, events and the progress record.

Stored runs hold these records, so names keep their meaning. A new field needs a default, and readers pass over fields
and events that they do not know.
"""

import signal
import time
from typing import Literal

from msgspec import Struct, field

# Variables.
RUN = "LAUNCHER_RUN"  # the run directory
RUN_ID = "LAUNCHER_RUN_ID"  # its identity when the supervisor began; empty or unset if it had none
ATTEMPT = "LAUNCHER_ATTEMPT"  # set only below a supervisor
RANK = "LAUNCHER_RANK"  # these two only for a local run
RANKS = "LAUNCHER_RANKS"
SHARE = "LAUNCHER_SHARE"  # which part of its job's CPUs and GPUs a packed run takes
KEEPER = "LAUNCHER_KEEPER"  # the process id of this rank's keeper
KEEPER_EVENTS = "LAUNCHER_KEEPER_EVENTS"  # the file in which that keeper records its events
SETUP_FAILED = "LAUNCHER_SETUP_FAILED"  # from the batch script: the slurm.setup line that failed
PYTHON_BEFORE_SETUP = "LAUNCHER_PYTHON_BEFORE_SETUP"  # and the `python` that was on the PATH before slurm.setup
CLUSTER = "LAUNCHER_CLUSTER"  # the user's default profile
NOTICE_RUN = "LAUNCHER_NOTICE_RUN"  # these three are for notify.command
NOTICE_STATE = "LAUNCHER_NOTICE_STATE"
NOTICE_TEXT = "LAUNCHER_NOTICE_TEXT"
RANK_VARIABLES = (RUN, RUN_ID, ATTEMPT, RANK, RANKS, KEEPER, KEEPER_EVENTS, SETUP_FAILED, PYTHON_BEFORE_SETUP)

# Signals.
STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGUSR2})  # each asks a run to save and leave
TIME_LIMIT_WARNING = signal.SIGUSR2
DUMP_STACKS = signal.SIGUSR1
ASK_POSITION = signal.SIGURG  # from a keeper to its rank: "where are you?" It is ignored by default
LISTENING = signal.SIGRTMIN  # from a rank to its keeper: "send the signals to me"
STOPPING = signal.SIGRTMIN + 1  # from a Session to its keeper: "I save and leave, so end the shell script around me"

# Exit codes.
EXIT_FAILED = 1
EXIT_BAD_USAGE = 2
EXIT_RESUMABLE = 75
EXIT_CTRL_C = 130

Action = Literal["finish", "restart", "requeue", "stop", "cancel", "fail", "prune"]


class Failure(Struct, frozen=True):
    """`kind` is `error` (bad input), `crashed` (an exception), `killed`, `hung`, or `peer` (another rank vanished)."""

    kind: str
    message: str
    rank: int | None = None
    node: str | None = None
    step: int | None = None
    traceback: str | None = None
    hardware: bool = False  # whether another node might not have the fault
    has_diverged: bool = False

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


class ProgressRecord(Struct, kw_only=True):
    """What rank 0 says of its attempt about once a second, from when it is ready to train."""

    start_step: int
    end_step: int
    saved_step: int
    total_steps: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    metrics: dict[str, float | None] = field(default_factory=dict)  # the latest value of each
    remarks: list[str] = field(default_factory=list)  # for `status`
    time: float = 0.0
    step_time: float | None = None  # when `end_step` was reached
    only_for_recovery: bool = False  # all that it has saved is recovery checkpoints
    has_validated: bool = False  # it has saved a validation, or a part of one, that an earlier attempt left undone

    @property
    def has_saved_last_step(self) -> bool:
        return self.total_steps is not None and self.saved_step >= self.total_steps


class Event(Struct, tag_field="event", tag=str.lower, kw_only=True):
    """A line of a file in `events/`. Its name there is that of its class, in lower case."""

    time: float = field(default_factory=time.time)


# A submission's events, written by the command that made it.


class Submitted(Event, kw_only=True):
    backend: str  # `local`, `slurm`, or `external` for the user's own launcher
    host: str | None = None
    pid: int | None = None
    process_start: float | None = None
    job_id: str | None = None
    total_steps: int | None = None
    path: str | None = None  # of the run, which tells it from a copy
    uid: int | None = None
    version: str | None = None  # of launcher


class Queued(Event, kw_only=True):
    job_id: str
    log: str
    comment: str | None = None  # the job's, which has the run's identity
    pack: list[str] = field(default_factory=list)  # the names of the job's runs, if it has several


class Returned(Event, kw_only=True):
    """The user's own job has come back after a requeue, in a new process."""

    host: str
    pid: int
    process_start: float


class Withdrawn(Event, kw_only=True):
    """A local sweep was stopped before this run's turn."""

    withdrawn: bool = True


# An attempt's events, written by its supervisor.


class Started(Event, kw_only=True):
    submission: int
    ranks: int
    job_id: str | None = None
    nodes: str | None = None
    job_script: str | None = None
    is_command: bool = False
    remarks: list[str] = field(default_factory=list)  # for `status`


class Progressed(Event):
    """A command that reports no steps has saved new work. It may be a later attempt that finds this out."""


class StacksRequested(Event):
    """`launcher stacks` waits for the keepers' answers."""


class NodesLost(Event, kw_only=True):
    """From the attempt's supervisor, or else from the next one."""

    nodes: str


class Ending(Event, kw_only=True):
    """The scheduler is taking the job away, and may kill the supervisor before it can say more."""

    reason: str


class Aborting(Event, kw_only=True):
    """A rank has failed or hangs. The others are to save the last finished step, and will then be killed."""

    is_hang: bool = False  # the keepers then ask their ranks where they are


class Ended(Event, kw_only=True):
    """Holds the last progress record too, so that `status` reads one file for a finished attempt."""

    action: Action
    reason: str
    end_time: float
    note: str | None = None
    exclude: str | None = None
    failure: Failure | None = None
    start_step: int | None = None
    end_step: int | None = None
    saved_step: int | None = None
    total_steps: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    step_time: float | None = None
    only_for_recovery: bool = False
    has_validated: bool = False


class Compared(Event, kw_only=True):
    """A decision of `--prune`. These have a file of their own, since they hold for all attempts."""

    rungs: str  # the name of their folder
    first_step: int | float
    rung: int
    step: int | float
    value: float | None  # None if the run has diverged
    why_pruned: str | None = None


# A rank's events, written by the rank or its keeper.


class RankEvent(Event, kw_only=True):
    signals: list[str] = field(default_factory=list)  # the names of the stop signals received


class Signalled(RankEvent):
    """The keeper has received a stop signal."""


class Rejoined(RankEvent):
    """The command has started another training, so a clean end before this was only that of the last one."""


class Completed(RankEvent):
    """A clean end: the run is done."""


class Stopped(RankEvent):
    """A clean end: the work is saved, and more is to come."""


class Exited(RankEvent, kw_only=True):
    """From a keeper: its command has ended without a fault. The run is done once all have `finished`."""

    finished: bool


class Failed(RankEvent, kw_only=True):
    """Has the fields of a `Failure`."""

    kind: str
    message: str
    rank: int
    node: str | None = None
    step: int | None = None
    traceback: str | None = None
    hardware: bool = False
    has_diverged: bool = False


class Stalled(RankEvent, kw_only=True):
    """Where a rank is, when it is asked for its stacks. Its keeper records one first, in case it does not answer."""

    rank: int
    node: str
    place: str | None = None
    waits_for_others: bool = False
    nodes: list[str] = field(default_factory=list)  # of all ranks, from those that know them


class CanRescue(RankEvent, kw_only=True):
    """This rank is one of the two that try to save after a fault, so the supervisor should wait for it."""

    rank: int


class Rescuing(RankEvent, kw_only=True):
    """It has begun to save the last finished step."""

    rank: int


class Rescued(RankEvent, kw_only=True):
    """It has saved `step`, or says why it could not. Unless this `is_final`, the attempt may yet go on."""

    rank: int
    step: int
    is_final: bool
    why_not: str | None = None


def keeper_poll_seconds(ranks: int) -> float:
    """Between a keeper's looks at its attempt's file. All of them together make under 500 a second."""
    return 1 + ranks / 500


CLEAN_ENDS = (Completed, Stopped)
AnyEvent = (
    (Submitted | Queued | Returned | Withdrawn)
    | (Started | Progressed | StacksRequested | NodesLost | Ending | Aborting | Ended | Compared)
    | (Signalled | Rejoined | Completed | Stopped | Exited | Failed)
    | (Stalled | CanRescue | Rescuing | Rescued)
)
