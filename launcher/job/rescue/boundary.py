"""The moment between two steps, and the checkpoint that can be made of it until the next update."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.core.plain_state import as_plain, converted
from launcher.job.job import Progress
from launcher.job.loop.state import LoopState
from launcher.job.model.rank_state import differences_among
from launcher.job.rescue.packing import LARGE_BYTES, Fingerprint, Torn, fingerprint, unpack
from launcher.job.rescue.savers import Note
from launcher.job.rescue.volatile import VolatileState
from launcher.job.tally import Tally, combine, means


class Boundary(NamedTuple):
    """What a saver keeps of it, beside the notes of the other ranks."""

    note: Note
    values: Tally  # the note's sums, which may still be on the device
    volatile: VolatileState
    loop: LoopState
    progress: Progress
    modes: dict[str, Any]
    checksums: list[Tensor]
    line: dict[str, float] | None  # what a line of metrics that is due has beside the means
    is_regular: bool  # a checkpoint is due anyway
    ends_a_step: bool  # or else a validation
    on_device: torch.cuda.Event | None


class Copies:
    """Copies each tensor to the CPU once, and keeps the large ones to be found by their fingerprints."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # the original keeps its address taken

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor.detach().to("cpu", copy=True)
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._copies:
            self._copies[key] = tensor, tensor.detach().to("cpu", copy=True)
        return self._copies[key][1]

    def large(self) -> dict[Fingerprint, Tensor]:
        return {fingerprint(each): each for _, each in self._copies.values() if each.nbytes > LARGE_BYTES}


def checkpoint_at(boundary: Boundary, live: dict[str, Any], notes: list[Note]) -> dict[str, Any]:
    """`live` is this rank's state as it is now. What may have changed since the boundary comes from the notes.

    The job may still be running, so all checks are made on the copies.
    """
    volatile, copies = boundary.volatile, Copies()
    volatile.check_plan()
    converted(volatile.read(is_first=False), copies)
    converted([live["model"], live["callbacks"]], copies)
    if not volatile.checksums.match(boundary.checksums, copies):
        raise Torn("the job had changed a parameter since, outside an update")
    large = copies.large()
    ranks = [unpack(note.state, large) for note in notes]
    first, state = ranks[0], converted(live, copies)
    state["model"].update(first["model"])
    for index, own in first["callbacks"].items():
        state["callbacks"][index] = own
    for index, averages in first.get("averages", {}).items():
        state["callbacks"][index].pop("unused", None)
        state["callbacks"][index] |= converted(volatile.averages[index]._state_with(first["model"], averages), copies)
    state |= {key: first[key] for key in ("feed", "generators", "dataset")}
    state |= {
        "step": boundary.loop.step,
        "loop": dataclasses.asdict(_loop_state(boundary, notes)),
        "line_is_due": boundary.line is not None,
        "progress": list(boundary.progress),
        "modes": boundary.modes,
        "parameters": volatile.parameter_state,
        "rank_differences": differences_among(ranks),
    }
    return as_plain(state)


def _loop_state(boundary: Boundary, notes: list[Note]) -> LoopState:
    sums, values = notes[0].unlogged
    sums = combine([sums, *(note.sums for note in notes)])
    if boundary.line is not None:
        sums, values = {}, values | means(sums, "train/") | boundary.line
    return dataclasses.replace(boundary.loop, unlogged_sums=sums, unlogged_values=values)
