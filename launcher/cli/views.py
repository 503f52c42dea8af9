"""Plans, states and results as text."""

from __future__ import annotations

import math
import shlex
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.text import command, plural, short_path, table
from launcher.config.durations import to_seconds
from launcher.config.placeholders import fill
from launcher.runs.deliveries import logger_errors
from launcher.runs.disk import DiskUse, size
from launcher.runs.events import read_kept
from launcher.runs.goodput import duration
from launcher.runs.heartbeat import modification_time
from launcher.runs.metrics import last_of_a_script, number
from launcher.runs.usage import Sample
from launcher.supervisor.status import Status

if TYPE_CHECKING:
    from launcher.actions.planning import Plan
    from launcher.supervisor.stacks import Stack

_LINES_BEFORE_A_KILL = 3
_NODES_SHOWN = 4


def plan(plan: Plan) -> str:
    first = plan.runs[0]
    config, train, resources = first.config, first.config.train, first.config.resources
    fewest, most = resources.ranks, resources.node_counts[-1] * resources.ranks_per_node
    ranks = _span(fewest, most)
    nodes = _span(resources.node_counts[0], resources.node_counts[-1], "node")
    on = "this machine" if resources.local else nodes
    if resources.gpus:
        where = f"{on} x {plural(resources.gpus, 'GPU')} = {_span(fewest, most, 'GPU')} in total"
        where += " (but train.device is cpu)" if train.device == "cpu" else ""
    else:
        where = f"on {on}, without GPUs"
    shares = sorted({train.batch_size // most, math.ceil(train.batch_size / fewest)})
    each = (" to " if resources.is_a_range else " or ").join(map(str, shares)) + " per rank"
    if (train.micro_batch_size or math.inf) < train.batch_size / fewest:
        each += f", {train.micro_batch_size} at a time"
    rows: list[tuple[str, object]] = [("sweep" if plan.is_sweep else "run", short_path(plan.folder))]
    if plan.is_sweep:
        rows += _sweep(plan)
    if own := config.command:
        where += "; the command runs once per node" if own.per_node else ""
        notice = "none" if own.signal == "none" else f"SIG{own.signal}"
        watchdog = f"{own.watch}, {config.recovery.hang_timeout}" if own.watch else "off"
        rows += [("command", shlex.join(fill(word, own.values) for word in own.words)), ("folder", own.folder)]
        rows += [("ranks", f"{ranks}: {where}"), ("notice", notice), ("watchdog", watchdog)]
        if own.resume_with:
            rows.append(("resumes", f"with {own.resume_with}, once {own.checkpoints} exists"))
    else:
        rows += [("job", config.job), ("ranks", f"{ranks}: {where}")]
    if first.trains and not own:
        rows += [("batch", f"{train.batch_size}: {each}"), ("steps", _length(plan))]
    if first.wait:
        rows.append(("after", f"{short_path(Path(first.wait.folder))} has completed"))
    if config.loggers:
        rows.append(("loggers", ", ".join(entry.name for entry in config.loggers)))
    if first.scaling:
        rows.append(("scaling", first.scaling))
    if not resources.local:
        site = config.slurm
        memory = site.mem or next(
            (f"{value} ({key})" for key, value in site.sbatch.items() if key.startswith("mem") and value), None
        )
        workers = " (slurm.cpus_per_task)" if own else f", with {plural(train.workers, 'loader worker')}"
        may_get_less = site.min_time and to_seconds(site.min_time) < to_seconds(site.time)
        time = f"{site.min_time} to {site.time}" if may_get_less else site.time
        rows += [
            ("time", f"{time} per allocation, requeued until done"),
            ("CPUs", f"{config.cpus_per_rank} per rank{workers}"),
            ("memory", f"{memory} per node" if site.mem else memory or "the site's default"),
            ("partition", site.partition or "the site's default"),
        ]
    return table(rows)


def _sweep(plan: Plan) -> list[tuple[str, object]]:
    config = plan.runs[0].config
    pack, prune = min(config.resources.pack, len(plan.runs)), config.prune
    at_once = pack * (1 if plan.is_local else config.slurm.max_parallel)
    pace = "one after another" if plan.is_local and pack == 1 else f"at most {at_once} at once"
    rows: list[tuple[str, object]] = [("runs", f"{len(plan.runs):,}, {pace}; the first one is shown")]
    if pack > 1:
        gpus = f", with {plural(count, 'GPU')}" if (count := config.resources.gpus_for(pack)) else ""
        rows.append(("pack", f"{pack} runs share {'this machine' if plan.is_local else 'a job'}{gpus}"))
    if prune.key:
        start = f"step {prune.first_step:,}" if prune.first_step else "an early result (prune.first_step)"
        best = "highest" if prune.mode == "max" else "lowest"
        rows.append(("prune", f"keeps the third with the {best} {prune.key}, at {start} and each threefold of it"))
    return rows


def _span(fewest: int, most: int, noun: str | None = None) -> str:
    end = plural(most, noun) if noun else str(most)
    return end if fewest == most else f"{fewest} to {end}"


def _length(plan: Plan) -> str:
    first = plan.runs[0]
    train = first.config.train
    start = first.status.step if first.status else first.checkpoint_step
    total = first.total_steps or (
        first.status.total_steps if first.status and not train.steps and first.status.state != "completed" else None
    )
    if total:
        length = f"{total:,}"
    elif train.epochs:
        length = plural(train.epochs, "epoch") + (f", or {train.steps:,} steps if fewer" if train.steps else "")
        length += "; the data's size is not known yet"
    else:
        length = "no limit"
    return length + (f", going on from {start:,}" if start else "")


def queued(plan: Plan, job_ids: list[str]) -> str:
    hints = [("state", command("status", plan.folder)), ("stop", command("cancel", plan.folder))]
    if not plan.is_sweep:
        hints.insert(1, ("output", command("logs", plan.folder, "--follow")))
    return f"\nQueued as job {', '.join(job_ids)}.\n{table(hints)}"


def overview(found: list[Status], folder: Path, disk: Sequence[DiskUse] = ()) -> str:
    if not found:
        return f"There are no runs under {folder}/. Start one with `launcher run` or `submit`, or name a run directory."
    rows: list[tuple[object, ...]] = [("RUN", "STATE", "STEP", "ETA", "RESTARTS", "GOODPUT", "JOB", "LATEST")]
    for status in found:
        latest = [f"{key} {number(status.metrics[key])}" for key in _headlines(list(status.metrics))]
        why = _stall(status) or status.detail
        if status.state == "failed" and status.failure:
            why = status.failure.first_line
        latest += [f"({textwrap.shorten(why, 90, placeholder=' ...')})"] if why else []
        name, state = str(status.run.path).removeprefix(f"{folder}/"), status.state_for_people
        eta = duration(status.eta_seconds) if status.eta_seconds else None
        restarts = max(0, len(status.history.attempts) - 1)
        goodput = None if status.time.goodput is None else f"{status.time.goodput:.0%}"
        rows.append((name, state, _progress(status), eta, restarts, goodput, status.job_id, "  ".join(latest)))
    if disk:
        sizes = ["DISK", *(size(each.total_bytes) for each in disk)]
        rows = [(*row[:-1], used, row[-1]) for row, used in zip(rows, sizes, strict=True)]
    return table(rows)


def _headlines(keys: list[str]) -> list[str]:
    """The two values for a run's line: a Job's summed losses; a script's own, or else whatever it logs."""
    losses = [key for key in keys if key.endswith("/loss") or (key.endswith("loss") and "/" not in key)]
    return (losses or [key for key in keys if not key.startswith(("speed/", "lr/"))])[:2]


def details(status: Status, disk: DiskUse | None = None) -> str:
    spent = status.time
    rows: list[tuple[str, object]] = [
        ("run", short_path(status.run.path)),
        ("state", status.state_for_people + (f" ({status.detail})" if status.detail else "")),
    ]
    own_step, values = (None, status.metrics) if status.has_steps else last_of_a_script(status.run)
    if own_step is not None:
        rows.append(("step", f"{own_step}, the last in its metrics.jsonl"))
    if status.has_steps:
        eta = f", about {duration(status.eta_seconds)} to go" if status.eta_seconds else ""
        since, stall = status.seconds_since_step, _stall(status)
        last = "" if since is None or stall else f"; the last one {duration(since)} ago"
        rows.append(("step", _progress(status) + eta + last))
        if stall:
            rows.append(("stuck?", f"{stall}. To see where: {command('stacks', status.run.path)}"))
    elif status.state == "running" and (written := modification_time(status.run.rank_log(0))):
        rows.append(("output", f"rank 0's last came {duration(max(0, time.time() - written))} ago"))
    if status.job_id:
        rows.append(("job", status.job_id))
    if spent.goodput is not None:
        uses = ", ".join(f"{use} {duration(seconds)}" for use, seconds in spent.seconds.items() if seconds >= 0.5)
        rows += [("goodput", f"{spent.goodput:.0%} of {duration(spent.allocated)}: {uses}")]
    rows += _labelled("usage", _usage(status.usage)) + _labelled("advice", (status.advice or "").splitlines())
    if spent.queued:
        rows.append(("queued", duration(spent.queued)))
    if disk:
        rows.append(("disk", disk))
    if kept := read_kept(status.run):
        rows.append(("kept", textwrap.shorten(", ".join(kept), 300, placeholder=" ...")))
    rows += [("logger", line) for line in loggers_behind(status)]
    blocks = [table(rows)]
    if changes := status.changes:
        blocks.append(table([("STEP", "CHANGE"), *((change.step, change) for change in changes)]))
    if attempts := status.as_dict()["attempts"]:
        lines: list[tuple[object, ...]] = [("ATTEMPT", "STEPS", "TIME", "RANKS", "NODES", "ENDED")]
        for index, attempt in enumerate(attempts, 1):
            ended = "; ".join([attempt["reason"] or "still running", *attempt["notes"]])
            steps = f"{attempt['start_step']}-{attempt['end_step']}" if status.has_steps else None
            took = duration(attempt["end_time"] - attempt["start_time"])
            lines.append((index, steps, took, attempt["ranks"], attempt["nodes"], ended))
        blocks.append(table(lines))
    if values:
        blocks.append(results(values))
    return "\n\n".join([*blocks, *filter(None, [failure(status)])])


def _labelled(label: str, lines: list[str]) -> list[tuple[str, object]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _stall(status: Status) -> str | None:
    if not status.is_stalled:
        return None
    usual = f"; a step usually takes {seconds:.2g} s" if (seconds := status.usual_step_seconds) else ""
    return f"nothing has moved for {duration(status.seconds_since_step or 0)}{usual}"


def _usage(nodes: list[Sample]) -> list[str]:
    """A line for each of a few nodes. Many share one, which gives ranges."""
    lines = []
    for group in [[node] for node in nodes] if len(nodes) <= _NODES_SHOWN else [nodes]:
        first, gpus = group[0], [gpu for node in group for gpu in node.gpus]
        limit = f" of {size(first.allocated_memory_bytes)}" if first.allocated_memory_bytes else ""
        parts = [
            f"{_range([node.cpus for node in group], '{:.1f}'.format)} of {plural(first.allocated_cpus, 'CPU')}",
            f"memory {_range([node.memory_bytes for node in group], size)}{limit} at its peak",
        ]
        if gpus:
            load = _range([gpu.load for gpu in gpus], "{:.0%}".format)
            used, total = _range([gpu.memory_bytes for gpu in gpus], size), _range([gpus[0].total_memory_bytes], size)
            power = _range([gpu.watts for gpu in gpus], "{:.0f} W".format)
            parts.append(f"{plural(len(first.gpus), 'GPU')}: load {load}, memory {used} of {total}, power {power}")
        lines.append(f"{first.node if len(group) == 1 else f'each of {len(group)} nodes'}: {'; '.join(parts)}")
    return lines


def _range(values: Sequence[float | None], show: Callable[[float], str]) -> str:
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys(map(show, (min(known), max(known))))) if known else "unknown"


def stacks(answers: Mapping[int, list[Stack]], tasks: int, only_rank: int | None) -> str:
    """Ranks that are at the same place stand together, and the smallest group comes first."""
    groups: dict[tuple[bool, str], list[Stack]] = {}
    for stack in (stack for found in answers.values() for stack in found):
        if only_rank in (None, stack.rank) and not stack.is_of_idle_worker:
            frames = takewhile(lambda frame: frame.function != "_worker_loop", stack.frames)  # the rest is the fork
            lines = [f"  {short_path(Path(each.file))}:{each.line} in {each.function}" for each in frames][::-1]
            groups.setdefault((stack.is_of_worker, "\n".join(lines) or f"  {stack.why_none}"), []).append(stack)
    blocks = []
    for (is_of_worker, text), group in sorted(groups.items(), key=lambda item: (item[0][0], len(item[1]))):
        ranks, nodes = sorted({stack.rank for stack in group}), sorted({stack.node for stack in group})
        who = f"{plural(len(group), 'loader worker')} of rank" if is_of_worker else "Rank"
        where = ", ".join(nodes) if len(nodes) <= _NODES_SHOWN else plural(len(nodes), "node")
        blocks.append(f"{who}{'s' * (len(ranks) > 1)} {_numbers(ranks)} on {where}:\n{text}")
    if silent := [task for task in range(tasks) if task not in answers]:
        blocks.append(
            f"No answer from task {_numbers(silent)}: still starting, already done, or on a node that is down."
        )
    if idle := [task for task, found in sorted(answers.items()) if not found]:
        blocks.append(f"No Python of the run's is at work in task {_numbers(idle)}.")
    return "\n\n".join(blocks) or f"No process is rank {only_rank}."


def _numbers(ascending: list[int]) -> str:
    """As `0-3, 7`."""
    runs = [[each for _, each in run] for _, run in groupby(enumerate(ascending), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def loggers_behind(status: Status) -> list[str]:
    fix = "" if status.is_live else f". To catch up: {command('sync', status.run.path)}"
    return [f"{name} is behind: {error.rstrip('.')}{fix}" for name, error in logger_errors(status.run).items()]


def outcome(status: Status) -> str:
    if status.state == "failed":
        advice = status.advice and f"Advice: {status.advice}"
        return "\n".join(filter(None, [failure(status), status.detail and f"Gave up: {status.detail}.", advice]))
    if status.state == "pruned":
        return f"Pruned{f': {status.detail}' if status.detail else ''}."
    if not status.has_steps:
        return f"{status.state.capitalize()}."
    if status.state != "completed":
        saved = f", saved at step {status.step}" if status.step else " before its first save"
        return f"{status.state.capitalize()}{saved}."
    values = status.run.last_results()
    where = f" Results: {short_path(status.run.results)}" if status.run.results.exists() else ""
    return (f"{results(values)}\n\n" if values else "") + f"Completed at step {status.step}.{where}"


def failure(status: Status) -> str | None:
    if (found := status.failure) is None:
        return None
    place = "" if found.rank is None else f" on rank {found.rank} (node {found.node})"
    when = "" if found.step is None else f" after step {found.step}"
    title = "Failed" if status.state == "failed" else "The last failure was"
    body = (found.traceback or found.message).rstrip()
    lines = [line for line in body.splitlines() if line.strip()]
    if found.traceback and found.kind == "killed" and status.state != "failed" and len(lines) > _LINES_BEFORE_A_KILL:
        body = "\n".join(["...", *lines[-_LINES_BEFORE_A_KILL:]])  # the output only shows how far it had come
    if found.traceback and found.first_line not in body:
        body += f"\n{found.message}"
    return f"{title}{place}{when}:\n{textwrap.indent(body, '  ')}"


def results(values: Mapping[str, float | None]) -> str:
    """A row per key. `val/SET/baseline/NAME` stands beside `val/SET/NAME`, in a column of its own."""
    rows: dict[str, dict[str, str]] = {}
    for key, value in values.items():
        *front, column, name = key.split("/") if key.count("/") >= 3 else ("", key)
        plain = "/".join([*front, name])
        rows.setdefault(plain if plain in values else key, {})[column if plain in values else ""] = number(value)
    columns = sorted({column for row in rows.values() for column in row})
    header = [("", *(column or "value" for column in columns))] if len(columns) > 1 else []
    return table([*header, *((name, *(row.get(column, "") for column in columns)) for name, row in rows.items())])


def _progress(status: Status) -> str:
    if not status.has_steps:
        return "-"
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
