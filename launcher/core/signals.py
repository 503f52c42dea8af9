"""Stop signals only set a flag, which the loop reads between steps. The rank's own children are left as they were."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # signal.getsignal raises and catches an error in each call
import faulthandler
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from types import FrameType
from typing import Any

from launcher.runs import protocol
from launcher.runs.events import read_events
from launcher.runs.protocol import DUMP_STACKS, EXIT_CTRL_C, LISTENING, STOP_SIGNALS, TIME_LIMIT_WARNING, Signalled
from launcher.supervisor.processes import is_ancestor

KEEPER_SECONDS = 0.2  # for a keeper to record a signal that has reached all processes of the job
WORKER_SECONDS = 60  # for a rank to return to Python, and so note a signal that its loader workers have had too

_PLAIN_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class StopSignals:
    """Notes the stop signals from `listen` until `release`.

    The time limit's warning stays blocked and is polled for. SLURM sends it to every process of the job, and the
    rank's children, which inherit the mask, would otherwise die of it.
    """

    listening: StopSignals | None = None

    def __init__(self) -> None:
        self.noted: set[int] = set()  # the warning is among them only after `received`
        self._handler = self._note  # one object, so that it can be told from other handlers
        self._earlier_handlers: dict[int, Any] = {}
        self._job_handlers: dict[int, Any] = {}
        self.children = Children()

    def listen(self, script_handlers: bool = False) -> None:
        """With `script_handlers`, the handlers so far are the user's own, and count as the job's."""
        self._earlier_handlers = {number: self._install(number) for number in STOP_SIGNALS}
        if script_handlers:
            self._job_handlers = {number: each for number, each in self._earlier_handlers.items() if callable(each)}
        signal.siginterrupt(signal.SIGCONT, False)  # submitit handles CONT, which SLURM sends along
        signal.pthread_sigmask(signal.SIG_BLOCK, {TIME_LIMIT_WARNING})
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS - {TIME_LIMIT_WARNING})  # the keeper has held them
        StopSignals.listening = self
        BaseProcess.start = _start  # type: ignore[method-assign, assignment]
        # As the process exits, multiprocessing sends TERM to the workers that are left, and waits for them.
        multiprocessing.util.Finalize(None, self.let_children_end, exitpriority=100)
        if keeper := _own_keeper():
            # Reading a running thread's frames can crash the process, and at a hang one is saving the last step.
            faulthandler.register(DUMP_STACKS, file=sys.__stderr__ or 2, all_threads=False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {DUMP_STACKS})
            os.kill(keeper, LISTENING)

    def received(self) -> set[str]:
        """The names of the signals so far. It also takes back any signal for which the job has set a handler."""
        if signal.sigtimedwait({TIME_LIMIT_WARNING}, 0):
            self.noted.add(TIME_LIMIT_WARNING)
        for number in STOP_SIGNALS:
            if _signal.getsignal(number) is not self._handler:
                self._job_handlers[number] = self._install(number)
                if number == signal.SIGTERM and keeper_has_sent_term():  # and the job's handler has had it
                    self.noted.add(number)
                    del self._job_handlers[number]
        return {signal.Signals(number).name for number in self.noted}

    def announce_stop(self) -> None:
        """The signal may have come to another rank. The keeper then ends the shell script around this one."""
        if keeper := _own_keeper():
            os.kill(keeper, protocol.STOPPING)

    def let_children_end(self) -> None:
        """From now on, any TERM ends a child."""
        self.children.rank_is_leaving.value = 1

    def run_job_handlers(self) -> None:
        """Call it once the work is saved, since such a handler often exits."""
        for number in sorted(self.noted):
            handler = self._job_handlers.get(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)

    def release(self) -> None:
        """After a signal the handlers stay: the process is leaving, and a late TERM must not end it before it has."""
        if StopSignals.listening is not self or self.received():
            return
        StopSignals.listening = None
        for number, handler in (self._earlier_handlers | self._job_handlers).items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {TIME_LIMIT_WARNING})

    def hand_back_in_child(self) -> None:
        """Gives a forked child the handlers that it would have had under plain Python."""
        StopSignals.listening = None
        for number, plain in _PLAIN_HANDLERS.items():
            if signal.getsignal(number) is self._handler:
                signal.signal(number, self._job_handlers.get(number, plain))
        self.children.set_up_in_child()

    def _install(self, number: int) -> Any:
        earlier = signal.signal(number, self._handler)
        signal.siginterrupt(number, False)  # not every C library retries an interrupted system call
        return signal.SIG_DFL if earlier is None else earlier

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.noted:
            os._exit(EXIT_CTRL_C)
        self.noted.add(number)
        self.children.rank_has_signal.value = 1


class Children:
    """SLURM and torchrun send TERM to every process. The rank may need its workers to finish the step that it saves."""

    def __init__(self) -> None:
        self.rank_has_signal, self.rank_is_leaving = RawValue("b"), RawValue("b")
        self._since = 0.0

    def set_up_in_child(self) -> None:
        is_below_slurm = protocol.KEEPER in os.environ and protocol.RANK not in os.environ
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and is_below_slurm:
            self._since = time.time()
            signal.signal(signal.SIGTERM, self._outlive_preemption)
        if loader_signals := sys.modules.get("torch.utils.data._utils.signal_handling"):
            set_up = loader_signals._set_worker_signal_handlers  # a DataLoader's worker calls this first

            def set_up_to_outlive_signals() -> None:
                set_up()
                for number in _PLAIN_HANDLERS:
                    signal.signal(number, self._note_in_worker)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _PLAIN_HANDLERS)

            vars(loader_signals)["_set_worker_signal_handlers"] = set_up_to_outlive_signals

    def _note_in_worker(self, number: int, frame: FrameType | None) -> None:
        if self.rank_is_leaving.value:
            os._exit(0)
        # It may be torch itself, giving up on this worker. By then the rank will know.
        timer = threading.Timer(WORKER_SECONDS, lambda: self.rank_has_signal.value or os._exit(0))
        timer.daemon = True
        timer.start()

    def _outlive_preemption(self, number: int, frame: FrameType | None) -> None:
        """Ends a pool's or a manager's process as usual, unless SLURM has sent TERM to the whole job."""
        since = self._since
        time.sleep(KEEPER_SECONDS)
        self._since = time.time()  # each of SLURM's signals excuses one, so the rank can still end this child
        if self.rank_is_leaving.value or "SIGTERM" not in keepers_signals(since):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class _NewInterpreter:
    """Travels with a process that is not forked from the rank, and sets it up as it is unpickled there."""

    def __init__(self, is_loader_worker: bool) -> None:
        self.is_loader_worker = is_loader_worker
        self.children = StopSignals.listening and StopSignals.listening.children

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["children"]:
            state["children"].set_up_in_child()
        if not (state["children"] and state["is_loader_worker"]):  # which does so once it has its handlers
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _PLAIN_HANDLERS)


def _start(process: Any, start: Any = BaseProcess.start) -> None:
    """With `spawn` or `forkserver`, the signals wait while the child imports. A fork server holds them for good."""
    if (process._start_method or multiprocessing.get_start_method()) == "fork":
        start(process)
        return
    process._launcher = _NewInterpreter(getattr(process._target, "__name__", "") == "_worker_loop")
    with holding_back_stop_signals(_PLAIN_HANDLERS):
        start(process)


def _own_keeper() -> int | None:
    keeper = int(os.environ.get(protocol.KEEPER, 0))
    return keeper if keeper and is_ancestor(keeper) else None


def keepers_signals(since: float = 0.0) -> set[str]:
    """The names of the stop signals that this process's keeper has received."""
    path = os.environ.get(protocol.KEEPER_EVENTS)
    events = (event for event in read_events(path) if isinstance(event, Signalled)) if path else ()
    return {name for event in events if event.time > since for name in event.signals}


def keeper_has_sent_term() -> bool:
    return bool(keepers_signals() - {TIME_LIMIT_WARNING.name})  # it passes INT on as TERM


@contextmanager
def holding_back_stop_signals(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Holds them back from the processes started in here, until those have set their handlers."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def ignore_stop_signals() -> None:
    """With a handler that does nothing, which, unlike SIG_IGN or a mask, the worker's own programs do not inherit."""
    for number in _PLAIN_HANDLERS:
        signal.signal(number, lambda number, frame: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PLAIN_HANDLERS)


# A signal that came between a fork and the child's own handlers would be lost, so it waits.
_fork = threading.local()


def _before_fork() -> None:
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _after_fork_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _after_fork_in_child() -> None:
    if StopSignals.listening:
        StopSignals.listening.hand_back_in_child()
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
