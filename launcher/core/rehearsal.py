"""The saved state as `launcher verify` compares it: a rank's after each step, and that in a script's own files."""

from __future__ import annotations

import io
import json
import pickle
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import nn

from launcher.config.section import dotted
from launcher.core.digest import exact_digest
from launcher.core.lines import METRICS
from launcher.core.nested import INSIDE, TYPE, walk
from launcher.core.registry import Entry, Scope
from launcher.core.watch import by_name
from launcher.runs.rehearsal import DIGEST, END, Recorder, digest_of_bytes, fingerprints

if TYPE_CHECKING:
    from launcher.core.rank import Rank
    from launcher.runs.rehearsal import Prints

# Which lines are yet to be written depends on the clock, so they are compared once written. The rest tells of the
# resumes themselves, and what it stands for shows in other state.
_BOOKKEEPING = (
    f"{METRICS}.",
    "data.",
    "workers.",
    "iterators.",
    "pipelines.",
    "training.seconds.",
    "replay.calls.",
    "replay.now.attributes.gained.",
    "replay.now.attributes.replaced.",
)


class Rehearsal:
    """Made as the loop begins, on each rank."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._recorder = rank, Recorder(rank.world.rank)
        self._is_done = self._has_validated = False
        loaded = [entry for entry in self._entries() if entry.state.load and rank.step]
        self._resume = {"restored": self._read(loaded), "restored_at": self._step()}
        train = nn.Module.train

        def noting_validation(module: nn.Module, mode: bool = True) -> nn.Module:
            self._has_validated |= not mode
            return train(module, mode)

        nn.Module.train = noting_validation  # type: ignore[assignment, method-assign]

    def after_step(self, epoch: int | None) -> None:
        rank, step = self._rank, self._step()
        facts = {"epoch": epoch, "is_accumulating": rank.is_accumulating(), "has_validated": self._has_validated}
        self._has_validated = False
        moment = f"step {step}, epoch {epoch}"
        if self._record(moment, **facts) and self._recorder.is_to_stop(moment, step):
            rank.signals.received()  # takes back the handler, should the script have replaced it
            signal.raise_signal(signal.SIGTERM)
        self._recorder.end_if_done(step)
        self._is_done |= step >= self._recorder.plan["steps"]

    def at_end(self) -> None:
        self._record(END, is_end=True)

    def _step(self) -> int:
        return self._rank.attempt.steps_before + self._rank.step

    def _record(self, moment: str, **facts: Any) -> bool:
        if self._is_done:
            return False
        resume, self._resume = self._resume, {}
        return self._recorder.record(moment, self._step(), self._read(self._entries()), **facts, **resume)

    def _entries(self) -> list[Entry]:
        return [entry for entry in self._rank.registry.entries.values() if entry.scope is not Scope.RUN]

    def _read(self, entries: list[Entry]) -> Prints:
        found: Prints = {}
        for entry in entries:
            state = entry.read(self._rank.world.device)
            if entry.key == ("files",):  # the Hugging Face Trainer's
                for name, content in state.items():
                    found |= fingerprints_of_file(name, content.numpy().tobytes())
            elif entry.state.refresh:
                found |= fingerprints(by_name(state), "variables", exact_digest)
            else:
                found |= fingerprints(state, dotted(entry.key), exact_digest)
        return {
            key.removeprefix("objects."): text
            for key, text in found.items()
            if not (key.endswith(TYPE) or f"{key}.".startswith(_BOOKKEEPING))
        }


def fingerprints_of_file(name: str, content: bytes) -> Prints:
    """Of each value in a file of torch, safetensors or JSON, and of the bytes of any other."""
    with suppress(ValueError, RuntimeError, pickle.UnpicklingError, safetensors.SafetensorError):
        if name.endswith(".safetensors"):
            return fingerprints(safetensors.torch.load(content), name, exact_digest)
        if not content.startswith(b"PK"):
            return fingerprints(walk(json.loads(content), _names_in_order), name)
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
        with torch.serialization.safe_globals([(_Inert, each) for each in classes]):
            return fingerprints(torch.load(io.BytesIO(content), "cpu", weights_only=True), name, exact_digest)
    return {name: DIGEST + digest_of_bytes(content)}


def _names_in_order(value: Any, key: object) -> Any:
    """JSON has no sets, and a set of names, such as peft's `target_modules`, has another order in each process."""
    return sorted(value) if type(value) is list and all(type(each) is str for each in value) else INSIDE


class _Inert(dict[str, Any]):
    """Stands for each class and function that a file names, so that its data is read and none of its code is run."""

    def __new__(cls, *arguments: Any) -> _Inert:
        self = super().__new__(cls)
        self["arguments"] = arguments
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self["state"] = state

    def __hash__(self) -> int:  # type: ignore[override]
        return 0
