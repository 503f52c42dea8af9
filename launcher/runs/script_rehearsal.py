"""A rehearsal inside a command's Python: it protects the user's files, and follows a script that has no Session.

That Python may be an old one without launcher, so this file uses the standard library alone.
"""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .rehearsal import FOLDER, PLAN, RECORDS, RUN, WRITTEN, Recorder, digest_of_bytes, fingerprints

FIRST = "first"  # the folder that the first rehearsal is moved to
NOTICE_SECONDS = 10  # for the notice to come back from the keeper
SPARE_STEPS = 10  # after the last, for a script that does not leave at once

_OF_LAUNCHER = ("checkpoints", "logs", "tensorboard", "metrics.jsonl", "results.json")


def install(submitted: Any) -> None:
    """`submitted` is the `AsSubmitted` that hears of every write and removal."""
    folder, note_write = os.environ[FOLDER], submitted.note_write
    began, run = json.loads(Path(folder, PLAN).read_text())["began"], f"{folder}/{RUN}/"

    def before_write(given: Any) -> None:
        path = os.path.abspath(os.fsdecode(given))
        is_inside = path.startswith(f"{folder}/")
        if "/." not in path[len(folder) * is_inside :] and "__pycache__" not in path:  # those hold caches
            if not is_inside and _has_files_older_than(path, began):
                why = "launcher verify does not change your files. Have the script write below {run}"
                raise PermissionError(errno.EACCES, why, path)
            if not is_inside or (path.startswith(run) and not path[len(run) :].startswith(_OF_LAUNCHER)):
                with suppress(FileExistsError):
                    os.symlink(path, f"{folder}/{WRITTEN}/{digest_of_bytes(os.fsencode(path))}")
        note_write(given)

    submitted.note_write = before_write
    sys.meta_path.insert(0, _Updates())


def _has_files_older_than(path: str, moment: float) -> bool:
    """An empty one is a lock, or has nothing to lose."""
    files = [path, *(os.path.join(top, name) for top, _, names in os.walk(path) for name in names)]
    return any(os.path.isfile(each) and os.path.getsize(each) and os.path.getmtime(each) < moment for each in files)


class _Updates:
    """Each update of one of torch's optimizers is a step. As a finder it finds nothing, but sees torch arrive."""

    def __init__(self) -> None:
        self._is_registered = False
        self._recorder: Recorder | None = None
        self._step = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        module = None if self._is_registered else sys.modules.get("torch.optim.optimizer")
        if register := getattr(module, "register_optimizer_step_pre_hook", None):
            self._is_registered = True
            register(self._before_update)

    def _before_update(self, optimizer: Any, *arguments: object) -> None:
        if "launcher.core.script" not in sys.modules:  # a Session or a callback rehearses by itself
            getattr(getattr(sys.modules["torch"], "compiler", None), "disable", lambda call: call)(self._at)(optimizer)

    def _at(self, optimizer: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        groups = [{name: each for name, each in group.items() if name != "params"} for group in optimizer.param_groups]
        states = [optimizer.state.get(each, {}) for each in parameters]
        state = fingerprints({"parameters": parameters, "optimizer": {"state": states, "param_groups": groups}}, "")
        restored = None
        if self._recorder is None:
            group = _process_group()
            self._recorder = Recorder(group.get_rank() if group else 0)
            self._step = self._place_of(state, self._recorder)
            restored = state
        recorder, step = self._recorder, self._step
        self._step += 1
        if step > recorder.plan["steps"] + SPARE_STEPS:
            os.kill(os.getpid(), signal.SIGKILL)
        if step > recorder.plan["steps"]:
            return
        is_new = recorder.record(f"update {step}", step, state, is_plain=True, restored=restored, restored_at=step)
        if is_new and recorder.is_to_stop(f"update {step}", step):
            _take_notice(recorder, step)

    @staticmethod
    def _place_of(state: dict[str, str], recorder: Recorder) -> int:
        """Only the script knows which step it goes on from. It is taken to be the first rehearsal's most alike."""

        def records(folder: Path) -> list[dict[str, Any]]:
            return [json.loads(path.read_text()) for path in (folder / RECORDS).glob(f"*-{recorder.rank}.json")]

        reached = max((each["step"] + 1 for each in records(recorder.folder)), default=0)
        earlier = (each for each in records(recorder.folder / FIRST) if each["step"] <= reached)
        return max(((len(state.items() & each["state"].items()), each["step"]) for each in earlier), default=(0, 0))[1]


def _process_group() -> Any:
    distributed = sys.modules["torch"].distributed
    return distributed if distributed.is_available() and distributed.is_initialized() else None


def _take_notice(recorder: Recorder, step: int) -> None:
    """Has the keeper give the script its notice, as before a preemption, and sees that it comes at this very step."""
    notice, arrived = recorder.plan["notice"], []
    can_wait = notice and threading.current_thread() is threading.main_thread()
    handler = signal.signal(notice, lambda number, frame: arrived.append(number)) if can_wait else None
    if group := _process_group():
        group.barrier()
    recorder.end_if_done(step)
    os.kill(int(os.environ["LAUNCHER_KEEPER"]), signal.SIGTERM)
    deadline = time.monotonic() + NOTICE_SECONDS
    while not arrived and time.monotonic() < deadline:
        time.sleep(0.01)
    if can_wait:
        signal.signal(notice, signal.SIG_DFL if handler is None else handler)
        signal.raise_signal(notice)
