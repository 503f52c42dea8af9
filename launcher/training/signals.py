"""Signals only set a flag. The loop reads it between steps."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from launcher.backends.processes import STOP_SIGNALS
from launcher.errors import EXIT_CTRL_C


@contextmanager
def noting_signals() -> Iterator[set[str]]:
    """Gives the names of the stop signals received so far."""
    received: set[str] = set()

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and "SIGINT" in received:
            os._exit(EXIT_CTRL_C)
        received.add(signal.Signals(number).name)

    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    for number in STOP_SIGNALS | {signal.SIGCONT}:  # submitit handles CONT, which SLURM sends along
        signal.siginterrupt(number, False)  # not every C library retries an interrupted system call
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the keeper has held them back
    yield received
    # Not after an exception: the process is leaving, and a late TERM must not end it before it has.
    if not received:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def children_deaf_to_signals() -> Iterator[None]:
    """Some sites signal loader workers too. A child inherits the mask, which leaves no gap before a handler is set."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
