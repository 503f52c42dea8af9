"""`python -m launcher.loggers ENTRY CODE` checks a logger. With `RUN FOLDER` after that, it follows the run.

It ends once it has read the run's last state from its input.
"""

import json
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from launcher.config.schema import Named
from launcher.config.validation import parse
from launcher.errors import UserError
from launcher.job.settings import construct, find_class
from launcher.loggers.mlflow import Mlflow
from launcher.loggers.wandb import Wandb
from launcher.runs.directory import Run
from launcher.runs.logger import Logger
from launcher.runs.logs import log_plainly
from launcher.supervisor.loggers import LAST_SECONDS


def build_logger(entry: Named, code: Path | None) -> Logger:
    shipped = {"wandb": Wandb, "mlflow": Mlflow}
    return construct(find_class(entry.name, shipped, Logger, ("name",), code), (), **entry.arguments)


def check(entry: Named, code: Path | None) -> int:
    try:
        build_logger(entry, code)
    except UserError as error:
        sys.exit(str(error).removeprefix(": "))
    return 0


def follow(entry: Named, code: Path | None, run: Run, folder: Path) -> int:
    from launcher.loggers.follower import Follower, Superseded  # a check needs no numpy

    log_plainly()
    ending: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_await_the_end, args=(os.dup(0), ending), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a client that asks for a login must not wait for it
    try:
        return 0 if Follower(run, folder, partial(build_logger, entry, code)).follow(ending) else 1
    except Superseded:
        return 0


def _await_the_end(descriptor: int, ending: SimpleQueue[str]) -> None:
    state = os.read(descriptor, 64).decode().strip()
    ending.put(state or "stopped")
    if not state:  # the parent has died, so nobody else would end a logger that hangs
        time.sleep(LAST_SECONDS)
        os.killpg(0, signal.SIGKILL)


def main(entry: str, code: str, *place: str) -> int:
    named, snapshot = parse(Named, json.loads(entry)), Path(code) if code else None
    return follow(named, snapshot, Run(Path(place[0])), Path(place[1])) if place else check(named, snapshot)


sys.exit(main(*sys.argv[1:]))
