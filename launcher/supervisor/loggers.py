"""Starts and ends a process for each of a run's loggers. The ranks never wait for one, whatever it does."""

import logging
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from launcher.config.interpreter import search_path
from launcher.config.schema import Named
from launcher.config.secrets import without_secrets
from launcher.runs.deliveries import logger_folders, read_delivery, write_delivery
from launcher.runs.directory import Run
from launcher.runs.protocol import Action
from launcher.supervisor.processes import kill_group
from launcher.supervisor.program import python_module
from launcher.supervisor.states import FINAL_STATES

LAST_SECONDS = 30.0  # for the loggers to catch up, once the ranks have left

# SLURM may signal every process of a job. A logger goes on until it is told that the ranks have saved.
_IGNORING_SIGNALS = ("bash", "-c", 'trap "" TERM INT HUP USR1 USR2; exec "$@"', "bash")

log = logging.getLogger(__name__)


def logger_command(entry: Named, code: Path | None) -> tuple[str, ...]:
    return python_module("launcher.loggers", entry.model_dump_json(), str(code or "")).command


class Loggers:
    def __init__(self, run: Run, entries: Sequence[Named]) -> None:
        self._processes = []
        for entry, folder in zip(entries, logger_folders(run, [entry.name for entry in entries]), strict=True):
            try:
                self._processes.append(_LoggerProcess(run, entry, folder))
            except OSError as error:
                log.warning("The logger %s could not be started: %s", folder.name, error)

    def close(self, action: Action | None, seconds: float | None = LAST_SECONDS) -> None:
        """Tells the loggers how the last attempt ended, gives them `seconds` to catch up, and then kills them."""
        for process in self._processes:
            process.tell(FINAL_STATES.get(action, "stopped"))
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            for process in self._processes:
                process.wait(deadline)
        finally:
            for process in self._processes:
                process.end()


class _LoggerProcess:
    def __init__(self, run: Run, entry: Named, folder: Path) -> None:
        self._folder, self._log = folder, run.logs / f"logger-{folder.name}.log"
        folder.mkdir(parents=True, exist_ok=True)
        self._process = subprocess.Popen(
            [*_IGNORING_SIGNALS, *logger_command(entry, run.code()), run.path, folder],
            env=os.environ | search_path(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._write_log, daemon=True)
        self._relay.start()

    def tell(self, state: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(f"{state}\n".encode())

    def wait(self, deadline: float | None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(deadline and max(0, deadline - time.monotonic()))

    def end(self) -> None:
        code = self._process.poll()
        kill_group(self._process)
        self._relay.join(1)  # something that it has started may still hold the pipe
        if code != 0 and not (delivery := read_delivery(self._folder)).error:
            why = "it was too slow, and was ended" if code is None else f"it exited with code {code}"
            with suppress(OSError):
                write_delivery(self._folder, replace(delivery, error=why))

    def _write_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                with suppress(OSError), self._log.open("a") as file:
                    file.write(without_secrets(line.decode(errors="replace")))
