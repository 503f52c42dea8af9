"""Starts a program's ranks, watches them and decides what follows. It knows neither torch nor SLURM."""

import signal


def hold_signals() -> None:
    """Blocks all signals but KILL and STOP. A keeper calls it before its other imports, so that none is missed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
