"""A rank's part in a rehearsal, one of the runs of `launcher verify`: it records each moment, and stops where told.

A command's Python loads this file, and may be an old one without launcher, so it uses the standard library alone.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Prints = dict[str, str]  # a value's fingerprint, by its dotted name

FOLDER = "LAUNCHER_REHEARSAL"  # the variable that names the folder with the plan, the records and the run
PLAN, RECORDS, INTERRUPTIONS, RUN = "plan.json", "records", "interruptions.jsonl", "run"
WRITTEN = "written"  # has a link to each file that a command has written
END = "end"  # the moment after the last step

DIGEST, FLOATS = "#", "~"  # how the fingerprint of a long value, and of a floating-point tensor, begins
SHOWN_CHARACTERS = 40
MAX_ITEMS, MAX_DEPTH, MAX_FILE_BYTES = 1000, 4, 2**20  # of the search for suspects, which only words the advice

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_OF_GENERATORS = ("random", "numpy.random", "torch._C")


def digest_of_bytes(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def digest_of_tensor(tensor: Any) -> str:
    """Without NumPy, which torch does not need."""
    copy = sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach().to_dense())
    return digest_of_bytes(bytes((ctypes.c_char * (copy.numel() * copy.element_size())).from_address(copy.data_ptr())))


def fingerprints(value: Any, key: str, digest: Callable[[Any], str] = digest_of_tensor) -> Prints:
    """A short text for each leaf of a nested value, by its dotted name. A tensor with no dimensions is a number."""
    value = _without_folder(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        own = value.to_local() if hasattr(value, "device_mesh") else value
        if own.dim():
            return {key: (FLOATS if own.is_floating_point() or own.is_complex() else DIGEST) + digest(own)}
        value = own.item()
    if isinstance(value, (set, frozenset)):
        value = sorted(map(repr, value))
    is_sequence = isinstance(value, (list, tuple, deque))
    if isinstance(value, Mapping) or (is_sequence and not all(isinstance(item, _SCALARS) for item in value)):
        found: Prints = {}
        for name, item in enumerate(value) if is_sequence else value.items():
            found.update(fingerprints(item, f"{key}.{_without_folder(name)}" if key else str(name), digest))
        return found
    text = repr([*map(_without_folder, value)] if is_sequence else value)
    return {key: text if len(text) <= SHOWN_CHARACTERS else DIGEST + digest_of_bytes(text.encode())}


def _without_folder(value: Any) -> Any:
    """Hydra and Lightning's loggers make a new one at each start."""
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


class Recorder:
    """A moment that is reached again after a kill replaces its record, as its step replaces the one that was lost."""

    def __init__(self, rank: int) -> None:
        self.folder, self.rank = Path(os.environ[FOLDER]), rank
        self.plan = json.loads((self.folder / PLAN).read_text())
        self.attempt = int(os.environ["LAUNCHER_ATTEMPT"])

    def record(self, moment: str, step: int, state: Prints, **facts: Any) -> bool:
        """Returns whether the run has come to that moment for the first time."""
        path = self.folder / RECORDS / f"{digest_of_bytes(moment.encode())}-{self.rank}.json"
        is_new, partial = not path.exists(), path.with_suffix(".partial")
        facts.update(moment=moment, step=step, rank=self.rank, attempt=self.attempt, time=time.time())
        partial.write_text(json.dumps({**facts, "state": state, "suspects": self._suspects()}))
        partial.replace(path)
        return is_new

    def is_to_stop(self, moment: str, step: int) -> bool:
        """Carries out the plan's kill, if it is for this moment. A stop is the caller's to make."""
        if step >= self.plan["steps"]:
            return True
        kind, place = self.plan["interruptions"].get(moment, (None, None))
        if kind and self.rank == 0:
            with (self.folder / INTERRUPTIONS).open("a") as file:
                print(json.dumps([self.attempt, f"a {kind} {place}"]), file=file)
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        return kind == "stop"

    def end_if_done(self, step: int) -> None:
        """Cancels the run after the plan's last step. Its length stays as it is, since a schedule may follow that."""
        if step >= self.plan["steps"]:
            events = Path(os.environ["LAUNCHER_KEEPER_EVENTS"]).parent
            max(events.glob("submission-*.jsonl")).with_suffix(".cancel").touch()

    def _suspects(self) -> Prints:
        """Where state hides from a checkpoint: the variables of the project's modules, and the files that it writes."""
        run = str(self.folder / RUN)
        own = {
            name: module
            for name, module in list(sys.modules.items())
            if type(module) is ModuleType  # a lazy one would load at a touch
            and (file := str(vars(module).get("__file__"))).startswith(run)
            and not any(part in file[len(run) :] for part in ("/.lib-", "/site-packages/"))
        }
        found: Prints = {}
        for module in own.values():
            for name, value in list(vars(module).items()):
                for key, leaf in islice(_data_in(value, name, own, MAX_DEPTH), MAX_ITEMS * (name[:2] != "__")):
                    found.update(fingerprints(leaf, f"{key} in {os.path.basename(module.__file__ or '')}"))
        for link in (self.folder / WRITTEN).iterdir():
            with suppress(OSError):  # it has been removed since
                if link.is_file() and link.stat().st_size <= MAX_FILE_BYTES:
                    found[f"the file {link.resolve().name}"] = DIGEST + digest_of_bytes(link.read_bytes())
        return found


def _data_in(value: Any, key: str, own_modules: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """The plain values and generators in containers and in objects of the project's classes."""
    kind = type(value)
    if kind in _SCALARS:
        yield key, value[:MAX_ITEMS] if kind in (str, bytes) else value
    elif kind.__name__ in ("Random", "RandomState", "Generator") and kind.__module__.startswith(_OF_GENERATORS):
        read = getattr(value, "getstate", None) or getattr(value, "get_state", None)
        state = read() if read else getattr(getattr(value, "bit_generator", None), "state", None)
        yield key, str(fingerprints(state, ""))
    elif kind.__module__ == "itertools" and kind.__name__ == "count":
        yield key, repr(value)
    elif depth:
        items: Any = ()
        if issubclass(kind, dict):
            items = dict.items(value)
        elif kind in (list, tuple, deque):
            items = list(enumerate(value)) if len(value) <= MAX_ITEMS else ()
        elif kind.__name__ == "SimpleNamespace" or (value if kind is type else kind).__module__ in own_modules:
            items = [(name, item) for name, item in getattr(value, "__dict__", {}).items() if name[:2] != "__"]
        for name, item in list(items) if len(items) <= MAX_ITEMS else ():
            yield from _data_in(item, f"{key}.{name}", own_modules, depth - 1)
