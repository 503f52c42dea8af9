"""A thread that speaks for a rank whose main thread is busy or stuck. It imports no torch."""

import faulthandler
import os
import select
import signal
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path

from launcher.core.attempt import RankAttempt
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.protocol import ASK_POSITION, Stalled
from launcher.slurm.environment import node_name
from launcher.supervisor.probes import places_in, scratch_file

LOOK_SECONDS = 0.5
MAX_COMPILE_SECONDS = 2 * 3600

_LAUNCHER = str(Path(__file__).parents[1])
# A rank whose innermost frame is in one of these waits for the others.
_COLLECTIVES = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/",
    f"{_LAUNCHER}/core/world.py",
    f"{_LAUNCHER}/job/step/",
)


class HangReporter(threading.Thread):
    """Tells the supervisor where the rank is when asked, and keeps the watchdog quiet while torch compiles."""

    def __init__(self, attempt: RankAttempt, hang_seconds: float) -> None:
        super().__init__(name="hang-reporter", daemon=True)
        self._attempt, self._heartbeat = attempt, Heartbeat(attempt.run, hang_seconds)
        self._compile_start: float | None = None
        self._questions, writer = os.pipe()
        # Python's own handlers wait for the main thread. This one writes to the pipe at once, from any thread.
        faulthandler.register(ASK_POSITION, writer, all_threads=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {ASK_POSITION})

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            if select.select([self._questions], [], [], LOOK_SECONDS)[0]:
                time.sleep(0.05)  # for the rest of what the handler writes
                os.read(self._questions, 2**16)
                with suppress(OSError):
                    self._answer()
            self._beat_while_compiling()

    def _answer(self) -> None:
        attempt = self._attempt
        with scratch_file() as scratch:
            places = places_in(threading.main_thread().ident or 0, scratch) or [("?", 0)]
        libraries = (_LAUNCHER, "<", sysconfig.get_path("stdlib"))
        own = [(file, line) for file, line in places if not file.startswith(libraries) and "-packages/" not in file]
        file, line = (own or places)[0]
        answer = Stalled(rank=attempt.placement.rank, node=node_name(), place=f"{Path(file).name}:{line}")
        # On a GPU the host runs on past a collective, and waits wherever it next needs a result.
        answer.waits_for_others = any(part in places[0][0] for part in _COLLECTIVES) or attempt.waits_for_its_gpu()
        answer.nodes = attempt.nodes
        attempt.record(answer)

    def _beat_while_compiling(self) -> None:
        if not is_compiling():
            self._compile_start = None
            return
        self._compile_start = self._compile_start or time.monotonic()
        if time.monotonic() - self._compile_start < MAX_COMPILE_SECONDS:
            self._heartbeat.beat()


def is_compiling() -> bool:
    """In any thread: on a GPU, autograd's own compiles the backward pass. torch's callbacks would go at a `reset`."""
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    return bool(getattr(handler, "_CompilationCallbackHandler__pending_callbacks_counter", 0))
