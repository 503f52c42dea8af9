"""Finished runs with given results, made without training."""

import itertools
import json

from launcher.config.schema import Config
from launcher.config.validation import parse
from launcher.runs.directory import Run, write_config
from launcher.runs.events import record_event
from launcher.runs.protocol import Ended, Failure, Started, Submitted
from launcher.runs.usage import Gpu, Sample, UsageWriter, usage_folder

HOSTILE = [
    "<script>window.hacked=1<\\script>",
    '<img src=x onerror="window.hacked=1">\'&amp;',
    "{{ 7 * 7 }} <!-- \u202eevil \u2028 \U0001f600",
    "=cmd|' calc'!A0",
    "w" * 200,
]


def finished(path, lines, hours=1.0, **config):
    """`lines` are those of metrics.jsonl."""
    run = Run.create(path, parse(Config, config if "command" in config else {"job": "my:Job", **config}))
    add_attempt(run, 1, 0, lines, hours)
    return run


def scripted(path, lines, results=None, error=None, **options):
    """The run of a script without a Session, which has written `lines` itself."""
    words = ["train", *(f"--{name}={value}" for name, value in options.items())]
    run = Run.create(path, parse(Config, {"command": {"words": words, "folder": "/"}}))
    run.metrics.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    if results is not None:
        run.results.write_text(json.dumps(results))
    record_event(run.submission_file(1), Submitted(time=0, backend="local"))
    record_event(run.attempt_file(1), Started(time=0, submission=1, ranks=1, is_command=True))
    end = {"action": "fail", "reason": "crashed", "failure": Failure("crashed", error)} if error else {}
    record_event(run.attempt_file(1), Ended(**{"action": "finish", "reason": "completed", "end_time": 60} | end))
    return run


def resumed(run, lines, **config):
    config = parse(Config, run.config_values() | config)
    write_config(run.submission_file(2, "config.json"), config)
    add_attempt(run, 2, json.loads(run.metrics.read_text().splitlines()[-1])["step"], lines, 1.0)


def add_attempt(run, number, start, lines, hours):
    with run.metrics.open("a") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in lines)
    time, end = 36_000.0 * number, lines[-1]["step"] if lines else start
    latest = {name: value for line in lines for name, value in line.items() if name != "step"}
    steps = {"start_step": start, "end_step": end, "saved_step": end, "seconds": {"compute": 3000 * hours}}
    record_event(run.submission_file(number), Submitted(time=time, backend="local"))
    record_event(run.attempt_file(number), Started(time=time, submission=number, ranks=run.config().resources.ranks))
    ended = Ended(action="finish", reason="completed", end_time=time + 3600 * hours, metrics=latest, **steps)
    record_event(run.attempt_file(number), ended)


def add_usage(run, nodes):
    """Ten minutes of each of the first two attempts. Node N uses N CPUs, and the driver says nothing of GPU 1."""
    usage_folder(run).mkdir()
    for node in range(nodes):
        writer = UsageWriter(run, node)
        gpus = [Gpu(0, 0.75, 2**33, 2**35, 300.0, 1), Gpu(1, None, None, None, None, None)]
        for attempt, minute in itertools.product((1, 2), range(1, 11)):
            time = 36_000 * attempt + 60 * minute
            writer.add(Sample(time, 60, attempt, f"n{node}", node, minute * 2**30, gpus, 32, 2**34))


def curve(name, values, start=0):
    return [{"step": start + 10 * index, name: value} for index, value in enumerate(values, 1)]


def with_rate(lr):
    return {"optimizers": {"default": {"lr": lr}}}
