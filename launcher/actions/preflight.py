"""Runs the checks that need the job's code, in a process of their own, so that `submit` imports none of it."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

from launcher.config.interpreter import search_path
from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.errors import UserError
from launcher.runs.snapshot import SameSnapshots
from launcher.supervisor.processes import kill_group

# Short-lived and nearly all imports, which are a third quicker without the garbage collector.
_PROGRAM = "import gc; gc.disable(); from launcher.job.preflight import main; main()"

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """For what a large sweep would otherwise hold in memory while another process holds torch."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: list[int] = []
        weakref.finalize(self, self._file.close)

    def append(self, item: Item) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Item]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)


def run_preflight(requests: Iterable[PreflightRequest]) -> list[PreflightReply]:
    """Importing a job may start processes, such as a Manager. They would hold a pipe open, and must end with it."""
    command = [sys.executable, "-B", "-P", "-c", _PROGRAM]
    snapshots = SameSnapshots()  # or a sweep's code would be imported once for each run
    with tempfile.TemporaryFile() as pickles, tempfile.TemporaryFile() as reply:
        for request in requests:  # one by one, so that the process never holds a whole sweep
            pickle.dump(replace(request, code=request.code and snapshots.first_like(request.code)), pickles)
        pickles.seek(0)
        environment = os.environ | search_path()
        process = subprocess.Popen(command, stdin=pickles, stdout=reply, env=environment, start_new_session=True)
        try:
            code = process.wait()
        finally:
            kill_group(process)
        reply.seek(0)
        if code or not (answer := reply.read()):
            job = request.config.job
            raise UserError(f"Python ended with code {code} while importing {job}. Try importing it yourself.")
    if isinstance(result := pickle.loads(answer), UserError):
        raise result
    return result
