"""Output that goes on while a run does: the progress bar, followed logs, and `status --watch`."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from launcher.cli import views
from launcher.cli.text import command, warn
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.goodput import duration
from launcher.runs.history import read_history
from launcher.runs.logs import DEBUGGER_PROMPT, Tail
from launcher.runs.metrics import number
from launcher.runs.protocol import EXIT_FAILED, EXIT_RESUMABLE
from launcher.slurm.status import CachedQueue, status_of, statuses

READ_SECONDS = 0.5
ECHO_SECONDS = 0.1  # on this machine, where someone may be typing at a prompt
LOOK_SECONDS = 5.0  # between looks at the state of runs


class _Echo:
    """Passes on a rank's new output, and a line for each attempt that ends."""

    def __init__(self, run: Run, rank: int, from_end: bool) -> None:
        self.run, self.tail = run, Tail(run.rank_log(rank), from_end)
        self.told = {attempt.number for attempt in read_history(run).attempts if attempt.action}

    def __call__(self) -> None:
        sys.stdout.writelines(self.tail.pieces())
        print(self.read(), end="", flush=True)

    def read(self) -> str:
        attempts = read_history(self.run).attempts
        text = self.tail.read()
        for attempt in attempts:
            if attempt.action in ("restart", "requeue") and attempt.number not in self.told:
                self.told.add(attempt.number)
                why = f" ({attempt.failure.message.splitlines()[0][:200]})" if attempt.failure else ""
                text += f"Attempt {attempt.number} ended: {attempt.reason}{why}. Next: {attempt.action}.\n"
        return text


class LocalDisplay(AbstractContextManager["LocalDisplay"]):
    """Shows local runs in turn, from a thread: a reader that stalls, such as `less`, must not stall the supervisor."""

    def __init__(self) -> None:
        self._turns: SimpleQueue[tuple[_Echo, threading.Event] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._show_all, daemon=True)
        self._thread.start()

    @contextmanager
    def showing(self, run: Run) -> Iterator[None]:
        self._turns.put((_Echo(run, 0, from_end=True), has_ended := threading.Event()))
        try:
            yield
        finally:
            has_ended.set()

    def __exit__(self, *error: object) -> None:
        self._turns.put(None)
        self._thread.join()

    def _show_all(self) -> None:
        for echo, has_ended in iter(self._turns.get, None):
            with suppress(OSError, UserError):  # a closed terminal or pipe, or a deleted run
                if sys.stdout.isatty():
                    _show_with_a_bar(echo, has_ended)
                while not has_ended.wait(ECHO_SECONDS):
                    echo()
                echo()


def _show_with_a_bar(echo: _Echo, has_ended: threading.Event) -> None:
    """Rank 0's output above a bar. It returns early for a debugger's prompt, or a command with a display of its own."""
    from rich.progress import BarColumn, Progress, TextColumn

    if echo.run.config_values().get("command"):
        return
    text = ""
    with Progress(BarColumn(), TextColumn("{task.description}", markup=False), transient=True) as bar:
        task = bar.add_task("starting", total=None)
        while not has_ended.wait(READ_SECONDS) and not (text := echo.read()).endswith(DEBUGGER_PROMPT):
            sys.stdout.write(text)
            text, status = "", status_of(echo.run)
            if status.latest and status.latest is status.history.attempts[-1]:
                losses = [status.metrics[key] for key in ("train/loss", "loss") if key in status.metrics]
                loss = f"  loss {number(losses[0])}" if losses else ""
                eta = f"  {duration(status.eta_seconds)} left" if status.eta_seconds else ""
                steps = f"step {status.step}" + (f"/{status.total_steps}" if status.total_steps else "")
                bar.update(task, completed=status.step, total=status.total_steps, description=steps + loss + eta)
    print(text, end="", flush=True)


def print_log(run: Run, rank: int, keep_going: bool) -> None:
    ranks = max((attempt.ranks or 0 for attempt in read_history(run).attempts), default=0)
    if rank and (run.config_values().get("command") or {}).get("per_node") and not run.rank_log(rank).exists():
        raise UserError(f"--rank {rank}: with --per-node there is a log for each node, and none yet for node {rank}.")
    if rank >= ranks > 0:
        raise UserError(f"--rank {rank}: the run has had ranks 0 to {ranks - 1}. Choose one of them.")
    if keep_going:
        _follow_log(run, rank, from_end=False)
    else:
        sys.stdout.writelines(Tail(run.rank_log(rank)).pieces())
    if not run.rank_log(rank).exists():
        status = status_of(run)
        submission = status.history.submissions[-1] if status.history.submissions else None
        if submission and submission.log and (text := Tail(Path(submission.log)).read()):
            print(f"No rank has written anything. This is the batch script's output, from {submission.log}:")
            print(text, end="")
        elif submission and submission.backend == "external":
            warn("This run was started by your own srun, torchrun or submitit, and its output went where that sent it.")
        else:
            warn(f"There is no output yet: the run is {status.state}.")


def follow(runs: list[Run]) -> None:
    warn("Following it. Ctrl-C leaves the job running.")
    if len(runs) == 1:
        _follow_log(runs[0], 0, from_end=True)
        return

    ask = CachedQueue()

    def look() -> tuple[str, bool]:
        found = statuses(runs, ask)
        return views.overview(found, runs[0].path.parent), any(status.is_live for status in found)

    watch(look, redraw=True)


def _follow_log(run: Run, rank: int, from_end: bool) -> None:
    echo, told, ask = _Echo(run, rank, from_end), None, CachedQueue()
    while (status := statuses([run], ask)[0]).is_live:
        if (status.state == "pending" or status.is_suspended) and status.detail not in (told, None):
            warn(f"{status.state_for_people.capitalize()} ({(told := status.detail)}).")
        for _ in range(int(LOOK_SECONDS / READ_SECONDS)):
            echo()
            time.sleep(READ_SECONDS)
    echo()


def watch(look: Callable[[], tuple[str, bool]], redraw: bool) -> None:
    """`look` gives the text, and whether it may still change."""
    from rich.live import Live
    from rich.text import Text

    text, is_live = look()
    if redraw and sys.stdout.isatty():
        with Live(auto_refresh=False) as screen:
            screen.update(Text(text, no_wrap=True), refresh=True)
            while is_live:
                time.sleep(LOOK_SECONDS)
                text, is_live = look()
                screen.update(Text(text, no_wrap=True), refresh=True)
        return
    print(text, flush=True)
    while is_live:
        time.sleep(LOOK_SECONDS)
        previous, (text, is_live) = text, look()
        if text != previous:
            print(text, flush=True)


def print_outcome(folder: Path, runs: list[Run]) -> int:
    """Says how the runs ended, and returns the exit code for that."""
    found = statuses(runs)
    states = {status.state for status in found}
    if found[0].run.path != folder:
        print(f"\n{views.overview(found, folder)}")
    else:
        (warn if states == {"failed"} else print)(f"\n{views.outcome(found[0])}")
    for line in (line for status in found for line in views.loggers_behind(status)):
        warn(f"Warning: the logger {line}")
    if states <= {"completed", "pruned"}:
        return 0
    if resumable := [status for status in found if status.can_resume]:
        failures = [status.failure for status in resumable if status.state == "failed" and status.failure]
        if any(failure.kind == "crashed" for failure in failures):
            print(f"To go on after fixing the code: {command('resume', folder, '--new-code')}")
            if resumable[0].run.config_values().get("command"):
                print(f"Or with other arguments: {command('resume', folder, 'command.words=[PROGRAM, WORD, ...]')}")
        else:
            print(f"To go on{' once the cause is mended' if 'failed' in states else ''}: {command('resume', folder)}")
    return EXIT_FAILED if "failed" in states else EXIT_RESUMABLE
