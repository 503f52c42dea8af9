"""The Python stacks of a live run, through the run directory.

`ask_for_stacks` touches a file, and the supervisor then records `StacksRequested`. Each keeper has its Pythons write
their stacks, with the handler of probes.py, and publishes them as its answer.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from launcher.runs.directory import Run
from launcher.runs.events import read_events
from launcher.runs.files import publishing
from launcher.runs.protocol import StacksRequested
from launcher.supervisor import probes, processes

ANSWER_SECONDS = 8.0  # for all keepers
PROCESS_SECONDS = 0.5  # for one process to write its stack

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OUTERMOST = ("in <module>\n", "in _run_module_as_main\n", "  ...\n")


class Frame(msgspec.Struct, array_like=True, frozen=True):
    file: str
    line: int
    function: str


class Stack(msgspec.Struct):
    rank: int
    node: str
    frames: tuple[Frame, ...]  # innermost first
    why_none: str | None = None

    @property
    def is_of_worker(self) -> bool:
        return any(frame.function == "_worker_loop" for frame in self.frames)

    @property
    def is_of_idle_worker(self) -> bool:
        """It waits for an index from its loader, and fetches nothing."""
        return self.is_of_worker and not any(frame.function == "fetch" for frame in self.frames)


class Answer(msgspec.Struct):
    request: float  # the time of the supervisor's event
    stacks: list[Stack]


def request_file(run: Run) -> Path:
    return run.events / "stacks-request"


def task_file(run: Run, task: int, kind: str) -> Path:
    """`txt` is what the task's Pythons write to, and `json` is the keeper's answer."""
    return run.events / "stacks" / f"task-{task}.{kind}"


def ask_for_stacks(run: Run, attempt: int, tasks: int) -> dict[int, list[Stack]]:
    """By task, for those that answer in time."""

    def requests() -> list[float]:
        return [event.time for event in read_events(run.attempt_file(attempt)) if isinstance(event, StacksRequested)]

    last = max(requests(), default=0.0)
    request_file(run).write_text(f"{time.time()}\n")
    answers: dict[int, list[Stack]] = {}
    deadline = time.monotonic() + ANSWER_SECONDS
    while len(answers) < tasks and time.monotonic() < deadline:
        time.sleep(0.2)
        for task in set(range(tasks)) - answers.keys() if max(requests(), default=0.0) > last else ():
            with suppress(OSError, msgspec.DecodeError):
                answer = msgspec.json.decode(task_file(run, task, "json").read_bytes(), type=Answer)
                if answer.request > last and answer.request in requests():
                    answers[task] = answer.stacks
    return answers


def collect_stacks(run: Run, task: int, node: str, rank_of: Callable[[int], int]) -> list[Stack]:
    """Those of the keeper's descendants. One without the handler gets no signal, since it would die of it."""
    path, stacks = task_file(run, task, "txt"), []
    for process in psutil.Process().children(recursive=True):
        if not processes.handles(process.pid, probes.WRITE_STACK) or processes.has_ended(process.pid):
            continue
        if processes.is_stopped(process.pid):
            stacks.append(Stack(rank_of(process.pid), node, (), "stopped by a signal"))
            continue
        path.write_bytes(b"")
        with suppress(psutil.Error):
            process.send_signal(probes.WRITE_STACK)
            frames = tuple(Frame(file, int(line), name) for file, line, name in _FRAME.findall(_once_written(path)))
            why_none = None if frames else "no answer, as when it waits for a disk or a driver"
            stacks.append(Stack(rank_of(process.pid), node, frames, why_none))
    return stacks


def publish_stacks(run: Run, task: int, answer: Answer) -> None:
    with publishing(task_file(run, task, "json"), durable=False) as file:
        file.write(msgspec.json.encode(answer))


def _once_written(path: Path) -> str:
    """The handler writes word by word, and marks no end."""
    text, deadline = "", time.monotonic() + PROCESS_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.01)
        text, before = path.read_text(errors="replace"), text
        if text == before and text.endswith(_OUTERMOST):
            break
    return text
