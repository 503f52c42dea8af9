"""What `status` suggests: for steps that were lost, for a run that spends its time badly, and for its next request."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from launcher.config.durations import to_seconds
from launcher.runs.directory import Run
from launcher.runs.disk import size
from launcher.runs.goodput import TimeSpent, duration
from launcher.runs.history import Attempt, History
from launcher.runs.usage import Sample, Waiting, merged
from launcher.supervisor.faults import OUT_OF_MEMORY

WORTH_ADVICE = 0.05  # of the allocated time
LONG_QUEUE_SECONDS = 600
CLEAR_SECONDS = 600  # of samples, before those of a run that has not completed count for advice
BUSY_SHARE = 0.85  # of a node's CPUs
HEADROOM = 1.5  # above what was used, in what to ask for
MUCH_TOO_MUCH = 3  # times what was used
DEFAULT_TIME = "04:00:00"  # nobody has chosen it, so it earns no advice

_GRACE = "a step and a save must fit into the time that `launcher doctor` shows"
_CUT_OFF = {
    "time_limit": "raise slurm.warning_seconds above the time for a step and a save",
    "cancelled": _GRACE,
    "preempted": _GRACE,
    "requeued": _GRACE,
}


def note_on_loss(attempt: Attempt, lost_steps: int) -> str | None:
    """A note on what an ended attempt has lost. It has no `action` if SLURM's KILL ended the supervisor too."""
    lost = f"lost {lost_steps:,} step{'' if lost_steps == 1 else 's'}" if lost_steps else None
    if not attempt.job_id or attempt.reason not in _CUT_OFF:
        return lost
    if lost:
        return f"{lost}: SLURM ended it before it had saved; {_CUT_OFF[attempt.reason]}, or save more often"
    if attempt.action is None and attempt.is_command and attempt.end_step is None:
        return f"SLURM killed the command before it had left, so it may not have saved; {_CUT_OFF[attempt.reason]}"
    return None


def what_would_help(history: History, spent: TimeSpent) -> str | None:
    """One line on the largest loss of time that a setting can reduce, if any is large enough."""
    if spent.goodput is None:
        return None
    last = history.attempts[-1]
    # No setting avoids the first start of a submission.
    restarts = [(before, each) for before, each in pairwise(history.attempts) if before.submission == each.submission]
    start_ups = (each.seconds.get("start-up", each.end_time - each.start_time) for _, each in restarts)
    losses, remedies = spent.seconds | {"restarts": sum(start_ups)}, _remedies(last)
    if any(before.reason == "time_limit" for before, _ in restarts):
        remedies["restarts"] += ", or ask for allocations that last longer"
    if any(attempt.reason == "hung" for attempt in history.attempts):
        losses["hangs"], remedies["hangs"] = losses["other"], "lower recovery.hang_timeout"
    use = max(remedies, key=lambda use: losses[use])
    if spent.queued > max(LONG_QUEUE_SECONDS, losses[use], spent.allocated / 2):
        share = spent.queued / (spent.queued + spent.allocated)
        return f"the queue took {share:.0%} of the time: allow a range of --nodes, or set slurm.min_time"
    if losses[use] < WORTH_ADVICE * spent.allocated:
        return None
    return f"{use} took {losses[use] / spent.allocated:.0%} of the time: {remedies[use]}"


def _workers(attempt: Attempt) -> str:
    if not attempt.is_command:
        return "train.workers"
    return "the loader's workers and slurm.cpus_per_task" if attempt.job_id else "the loader's workers"


def _remedies(attempt: Attempt) -> dict[str, str]:
    return {
        "waiting for data": f"raise {_workers(attempt)}, or make a sample cheaper to load",
        "repeated work": "lower checkpoint.every_minutes",
        "validation": "validate less often, or on fewer samples",
        "saving": "save less often, or keep the run on a faster disk",
        "restarts": "make set-up quicker",
    }


def how_to_resume(run: Run, attempt: Attempt) -> str | None:
    """For a command that was given up on with no fault of its own: it got nowhere."""
    if attempt.action != "fail" or attempt.failure or not attempt.is_command or attempt.end_step is not None:
        return None
    return (
        "say where it saves and how it loads that, as in: "
        f"launcher resume {shlex.quote(str(run.path))} 'command.checkpoints={{run}}/checkpoint-*' "
        "--resume-with='--resume {checkpoint}'\n"
        "if it needs no flag to resume, give --resume-with=''; if it never saves, ask for a longer --time"
    )


def after_out_of_memory(run: Run, attempt: Attempt, usage: Sequence[Sequence[Sample]]) -> str | None:
    """If the kernel has said so, or something was killed on a node that was near its limit."""
    if (failure := attempt.failure) is None:
        return None
    samples = [each for node in usage for each in node if (each.attempt, each.node) == (attempt.number, failure.node)]
    peak = max((each.memory_bytes for each in samples), default=0)
    limit = samples[-1].allocated_memory_bytes if samples else None
    was_killed = any(words in failure.message for words in ("SIGKILL", "signal: Killed", "code 137"))
    if failure.message != OUT_OF_MEMORY and not (was_killed and limit and peak >= 0.8 * limit):
        return None
    seen = f"{failure.node} ran out of memory" + (f": the last peak seen was {size(peak)}" if peak else "")
    if limit is None:
        return f"{seen}. Use fewer loader workers" + (", or raise slurm.mem" if attempt.job_id else "")
    line = f"launcher resume {shlex.quote(str(run.path))} slurm.mem={_gigabytes(HEADROOM * limit)}"
    return f"{seen}, of a limit of {size(limit)}. Ask for more: {line}"


def on_usage(
    attempt: Attempt, nodes: Sequence[Sequence[Sample]], config: Mapping[str, Any], is_whole_run: bool
) -> Iterator[str]:
    """What an attempt's samples show clearly. `is_whole_run` says that it did all the work, from start to end."""
    wholes = [merged(samples) for samples in nodes]
    if not wholes or min(each.seconds for each in wholes) < (5 if is_whole_run else CLEAR_SECONDS):
        return
    gpus = [(node, gpu) for node in wholes for gpu in node.gpus]
    if unused := [f"{gpu.index} of {node.node}" for node, gpu in gpus if gpu.processes == 0 and not gpu.load]:
        named = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
        yield f"no rank uses GPU {named}: ask for fewer --gpus, or put each rank on the GPU of its LOCAL_RANK"
    for node, gpu in gpus:
        if gpu.processes and gpu.load is not None and gpu.load < 0.5 and node.cpus >= BUSY_SHARE * node.allocated_cpus:
            yield (
                f"GPU {gpu.index} of {node.node} waits for data: it works {gpu.load:.0%} of the time, while all "
                f"{node.allocated_cpus} CPUs are busy. Raise {_workers(attempt)}, or make a sample cheaper to load"
            )
            break
    if attempt.job_id and (smaller := list(_smaller_request(attempt, nodes, config.get("slurm", {}), is_whole_run))):
        used, settings = zip(*smaller, strict=True)
        yield f"it used {', '.join(used)}. A smaller request starts sooner: {' '.join(settings)}"


def _smaller_request(
    attempt: Attempt, nodes: Sequence[Sequence[Sample]], asked: Mapping[str, Any], is_whole_run: bool
) -> Iterator[tuple[str, str]]:
    """What was used and the setting to type, for each thing of which the user has asked for much too much."""
    samples = [each for node in nodes for each in node]
    memory, limit = max(each.memory_bytes for each in samples), samples[-1].allocated_memory_bytes
    if asked.get("mem") and limit and limit >= max(MUCH_TOO_MUCH * memory, memory + 2**32):
        yield f"{size(memory)} of {size(limit)} on a node", f"slurm.mem={_gigabytes(HEADROOM * memory)}"
    cpus, per_rank = max(each.cpus for each in samples) * len(nodes) / (attempt.ranks or 1), asked.get("cpus_per_task")
    if per_rank and per_rank >= max(MUCH_TOO_MUCH * cpus, cpus + 4):
        yield f"{cpus:.1f} of {per_rank} CPUs a rank", f"slurm.cpus_per_task={math.ceil(HEADROOM * cpus) or 1}"
    seconds, time = attempt.end_time - attempt.start_time, asked.get("time", DEFAULT_TIME)
    if is_whole_run and time != DEFAULT_TIME and to_seconds(time) >= max(MUCH_TOO_MUCH * seconds, seconds + 3600):
        hours, minutes = divmod(15 * math.ceil(HEADROOM * seconds / 900), 60)
        yield f"{duration(seconds)} of {duration(to_seconds(time))}", f"slurm.time={hours:02}:{minutes:02}:00"


def on_last_rank(waiting: Mapping[int, Waiting], ranks: int) -> str | None:
    """Names a rank that is found waiting far less often than each of the others, by more than chance allows."""
    if len(waiting) != ranks or ranks < 2:
        return None
    (own, rank), (others, _), *_ = sorted((each.waiting / each.samples, rank) for rank, each in waiting.items())
    if others - own < 0.2 + 2 / math.sqrt(min(each.samples for each in waiting.values())):
        return None
    return (
        f"rank {rank} is the last to arrive: the others wait {others:.0%} of the time or more, and it {own:.0%}. "
        "`launcher stacks` shows what it does meanwhile"
    )


def _gigabytes(count: float) -> str:
    return f"{max(1, math.ceil(count / 2**30))}G"
