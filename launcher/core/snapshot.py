"""A quick record of a rank's state between two steps, from which that state can be had again during the next step.

It has a copy of what is small, and a checksum of what is large. So it holds for as long as nothing large changes.

A survivor checks its state against the checksums of all ranks, so a host may queue an update behind a collective that
never ends.
"""

import ctypes
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.config.section import Key, dotted
from launcher.core.cuda import Fence, gpus_of
from launcher.core.digest import as_integers, checksum
from launcher.core.nested import INSIDE, map_tensors, walk
from launcher.core.registry import Entry, Registry, Scope
from launcher.core.torch_internals import stored_count
from launcher.core.world import World

SMALL_BYTES = 2**20  # of a tensor that is copied, and of all the weights of an entry if those are
MANY_SMALL_BYTES = 2**21  # where an entry has more in small tensors, as an average of a model has, only the
TINY_BYTES = 2**14  # tiny ones among them are copied
GROUP_BYTES = {"cuda": 2**26}  # are joined for one checksum, to save kernels. On a CPU they should stay in its cache
CPU_GROUP_BYTES = 2**18
MAX_ODD_BYTES = 2**23  # of an entry's sparse tensors and subclasses, of which only a whole copy can be taken
MAX_CHANGES = 2  # of an entry's layout, after which it is watched apart from the others

_SLOT = "__launcher_slot__"
_END = object()  # closes a row of objects, so that a longer or a shorter one differs from it
_UNCHANGING = (Tensor, nn.Module, dict, list, tuple, type(None), bool, int, float, str, torch.dtype, torch.device)

Place = tuple[int, int, tuple[int, ...], tuple[int, ...], torch.dtype]  # a group, its byte there, shape, strides, type
Bits = Tensor | bytes  # those on a CPU are bytes, which take far less time to join and to send


class StateChanged(Exception):
    """The state of a finished step cannot be had any more. The message says why."""


class TooLarge(Exception):
    """Snapshots would cost too much. The message says why."""


class Joined:
    """Dense tensors as a few flat groups of their bits. It has views of them, so it follows their values."""

    def __init__(self, tensors: Sequence[Tensor], limit: float = math.inf) -> None:
        self.groups: list[list[Tensor]] = []
        self.places: list[Place] = []
        ends: dict[tuple[torch.device, torch.dtype], tuple[int, int]] = {}  # a kind's latest group, and its bytes
        for tensor in tensors:
            bits = as_integers(tensor.detach().as_strided((tensor.numel(),), (1,)))
            group, start = ends.get((bits.device, bits.dtype), (-1, 0))
            if group < 0 or start + bits.nbytes > limit:
                group, start = len(self.groups), 0
                self.groups.append([])
            self.groups[group].append(bits)
            self.places.append((group, start, (*tensor.shape,), tensor.stride(), tensor.dtype))
            ends[bits.device, bits.dtype] = group, start + bits.nbytes

    def copiers(self) -> list[Callable[[], Bits]]:
        """One for each group."""
        return [
            partial(b"".join, [*map(_memory_of, group)]) if group[0].is_cpu else partial(torch.cat, group)
            for group in self.groups
        ]

    def checksummers(self) -> list[Callable[[], Bits]]:
        return [partial(_checksum_of, group) for group in self.groups]

    def on_cpu(self) -> Iterator[Tensor]:
        """A copy that launches no kernel, since loading one can block beside a collective that is stuck."""
        return (torch.cat([each.cpu() for each in group]) for group in self.groups)


def _checksum_of(group: list[Tensor]) -> Tensor:
    return checksum(torch.cat(group) if len(group) > 1 else group[0])


def _memory_of(flat: Tensor) -> Any:
    """Through NumPy, the tensor could never be resized again."""
    return (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())


def as_tensor(bits: Bits) -> Tensor:
    """On the CPU."""
    return torch.frombuffer(bytearray(bits), dtype=torch.uint8) if isinstance(bits, bytes) else bits.cpu()


def tensors_at(places: Iterable[Place], groups: Sequence[Tensor]) -> list[Tensor]:
    """Cuts the groups up again."""
    tensors = []
    for group, start, shape, strides, dtype in places:
        whole = groups[group].view(torch.uint8)
        bits = whole[start : start + math.prod(shape) * dtype.itemsize]
        tensors.append((bits if len(bits) == len(whole) else bits.clone()).view(dtype).as_strided(shape, strides))
    return tensors


class Outline(NamedTuple):
    """An entry's state with slots in place of its tensors. It seldom changes."""

    structure: Any
    own_places: list[Place]


class Taken(NamedTuple):
    """What a snapshot has of one entry."""

    layout: "Layout"
    own: list[Bits]  # copies of what may differ between ranks: the groups, and then the tensors that are not dense
    shared: list[Bits]  # copies or checksums of the rest, which other ranks must have too

    def shared_tensors(self) -> list[Tensor]:
        """On the CPU, as they were then."""
        layout = self.layout
        if layout.copies_all:
            return tensors_at(layout.shared.places, [*map(as_tensor, self.shared)])
        groups = []
        for index, group in enumerate(layout.shared.on_cpu()):
            # The copy is what gets checked, since the training may still be running.
            if self.shared and not torch.equal(checksum(group), as_tensor(self.shared[index])):
                raise StateChanged(
                    f"{dotted(layout.entry.key)} has changed since, and is too large to copy in each step"
                )
            groups.append(group)
        return tensors_at(layout.shared.places, groups)


def filled(outline: Outline, bits: Sequence[Bits], shared: Sequence[Tensor]) -> Any:
    own = [*map(as_tensor, bits)]
    tensors = {"own": tensors_at(outline.own_places, own), "odd": own, "shared": shared}

    def visit(value: Any, key: Key) -> Any:
        return tensors[value[_SLOT]][value["index"]] if type(value) is dict and _SLOT in value else INSIDE

    return walk(outline.structure, visit)


class _Watch:
    """Tells whether containers still hold the same objects, and tensors the same memory: `.data` may be replaced."""

    def __init__(self, containers: list[Iterable[Any]], tensors: list[Tensor]) -> None:
        self.containers, self.tensors = containers, tensors
        self._views = *{id(each): each for each in containers}.values(), [_END]
        self._contents, self._memory = [*chain(*self._views)], self._look_at_memory()

    def holds(self) -> bool:
        return all(map(operator.is_, chain(*self._views), self._contents)) and self._look_at_memory() == self._memory

    def _look_at_memory(self) -> list[int]:
        return [*map(Tensor.data_ptr, self.tensors), *map(Tensor.numel, self.tensors)]


class Layout:
    """Where an entry's tensors are. Finding them takes far longer than copying them, so it is kept while it holds."""

    def __init__(self, entry: Entry, device: torch.device, earlier: "Layout | None") -> None:
        self.entry = entry
        found: dict[int, Tensor] = {}
        state = map_tensors(lambda tensor, key: found.setdefault(id(tensor), tensor), entry.read(device))
        dense = [each for each in found.values() if _is_dense(each)]
        self._odd = [each for each in found.values() if not _is_dense(each)]
        if sum(map(_bytes_of, self._odd)) > MAX_ODD_BYTES:
            raise TooLarge(
                f"{dotted(entry.key)} has large tensors that are sparse, quantised or of a class of their own"
            )
        containers = entry.state.containers()
        is_known = containers is not None and all(
            isinstance(each, _UNCHANGING) or callable(each) for each in chain(*containers)
        )
        self.watch = _Watch(containers or [], dense) if is_known else None
        own, shared = _own_and_shared(entry, dense)
        kinds = {"own": enumerate(own), "shared": enumerate(shared), "odd": enumerate(self._odd, -len(self._odd))}
        slots = {id(each): {_SLOT: kind, "index": index} for kind in kinds for index, each in kinds[kind]}

        self.gpus = gpus_of(found.values())
        self.shared_bytes = sum(each.nbytes for each in shared)
        self.copies_all = self.shared_bytes <= SMALL_BYTES
        self.relies_on_updates = entry.changes_only_in_updates and not self.copies_all
        self._shared_forms: list[Any] = [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in shared]
        if earlier and earlier._shared_forms == self._shared_forms:
            self.shared: Joined = earlier.shared
            self._shared_readers: list[Callable[[], Bits]] = earlier._shared_readers
        elif self.copies_all:
            self.shared = Joined(shared)
            self._shared_readers = self.shared.copiers()
        else:
            self.shared = Joined(shared, GROUP_BYTES.get(shared[0].device.type, CPU_GROUP_BYTES))
            self._shared_readers = [] if self.relies_on_updates else self.shared.checksummers()
        joined = Joined(own)
        own_readers = joined.copiers()
        own_readers += (partial(_copy_of, each) for each in self._odd)
        self.readers, self.own_count = own_readers + self._shared_readers, len(own_readers)
        structure = map_tensors(lambda tensor, key: slots[id(tensor)], state) if found else state
        self.outline = Outline(structure, joined.places)

    def holds(self) -> bool:
        return self.watch is not None and self.watch.holds()


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _is_dense(tensor: Tensor) -> bool:
    """Whether its values fill a stretch of memory, in any order."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or not tensor.numel():
        return False
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _bytes_of(tensor: Tensor) -> int:
    return (tensor.numel() if tensor.layout is torch.strided else stored_count(tensor)) * tensor.element_size()


def _own_and_shared(entry: Entry, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Which are likely to differ between ranks, or to change before an update. Being wrong costs a save, and no bit."""
    if entry.scope is Scope.REPLICATED or entry.state.is_optimizer_state:
        return [], tensors
    own = [each for each in tensors if each.nbytes <= SMALL_BYTES and not isinstance(each, nn.Parameter)]
    if sum(each.nbytes for each in own) > MANY_SMALL_BYTES:
        own = [each for each in own if each.nbytes <= TINY_BYTES]
    taken = set(map(id, own))
    return own, [each for each in tensors if id(each) not in taken]


class Plan:
    """All that a snapshot does, as one list of calls. Their results are told apart only when they are needed."""

    def __init__(self, copied: list[Entry], layouts: list[Layout], device: torch.device) -> None:
        """The `copied` entries make their own copies."""
        self.copied, self.layouts = copied, layouts
        self.gpus = {gpu for layout in layouts for gpu in layout.gpus} | ({device} if device.type == "cuda" else set())
        self.readers = [entry.state.read_quickly or entry.state.read for entry in copied]
        self.own: list[slice] = []  # where each layout's results are
        self.shared: list[slice] = []
        for layout in layouts:
            start = len(self.readers)
            self.readers += layout.readers
            self.own.append(slice(start, start + layout.own_count))
            self.shared.append(slice(start + layout.own_count, len(self.readers)))

    def entries(self) -> list[Entry]:
        return [*self.copied, *(layout.entry for layout in self.layouts)]


@dataclass(slots=True)
class Snapshot:
    step: int
    moment: str  # which of those between that step and the next
    is_regular: bool  # a checkpoint is due anyway
    plan: Plan
    results: list[Any]  # of its readers
    replicas: Sequence[int] = ()  # on several ranks: for each layout, a sum of its shared bits
    fence: Fence | None = None  # after its work on the GPUs
    next_update: Fence | None = None  # before that, once the host has come to it

    def copies(self) -> dict[Key, Any]:
        return {entry.key: state for entry, state in zip(self.plan.copied, self.results, strict=False)}

    def taken(self) -> list[Taken]:
        plan, results = self.plan, self.results
        places = zip(plan.layouts, plan.own, plan.shared, strict=True)
        return [Taken(layout, results[own], results[shared]) for layout, own, shared in places]

    def check(self) -> None:
        """An update that is queued behind a dead rank's collective never runs, and so changes nothing."""
        is_exposed = any(layout.relies_on_updates for layout in self.plan.layouts)
        if is_exposed and self.next_update and self.next_update.is_reached():
            raise StateChanged("the fault came within the next update")


class Snapshots:
    """Keeps the plan up to date. One look at all steady layouts takes less time than one at each."""

    plan: Plan

    def __init__(self, registry: Registry, world: World) -> None:
        self._registry, self._world = registry, world
        self._registered = -1
        self._changes = Counter[Key]()
        self._steady = _Watch([], [])
        self._unsteady: list[int] = []  # as the groups of an optimizer are under a schedule

    def take(self, step: int, moment: str, is_regular: bool) -> Snapshot:
        if self._registered != self._registry.changes:
            self._list_entries()
        for refresh in self._refreshers:
            refresh()
        if not self._steady.holds():
            self._renew(range(len(self.plan.layouts)))
            self._watch_the_steady()
        elif self._unsteady:
            self._renew(self._unsteady)
        return Snapshot(step, moment, is_regular, self.plan, [*map(operator.call, self.plan.readers)])

    def _renew(self, indices: Iterable[int]) -> None:
        layouts, device = self.plan.layouts.copy(), self._world.device
        for index in indices:
            if not (layout := layouts[index]).holds():
                layouts[index] = Layout(layout.entry, device, layout)
                self._changes[layout.entry.key] += 1
        if layouts != self.plan.layouts:
            self.plan = Plan(self.plan.copied, layouts, device)

    def _watch_the_steady(self) -> None:
        containers, tensors, self._unsteady = [], [], []
        for index, layout in enumerate(self.plan.layouts):
            if layout.watch and self._changes[layout.entry.key] <= MAX_CHANGES:
                containers += layout.watch.containers
                tensors += layout.watch.tensors
            else:
                self._unsteady.append(index)
        self._steady = _Watch(containers, tensors)

    def _list_entries(self) -> None:
        entries = [part for entry in self._registry.entries.values() for part in _parts_of(entry)]
        self._registered, device = self._registry.changes, self._world.device
        self._refreshers = [each.state.refresh for each in self._registry.entries.values() if each.state.refresh]
        copied = [entry for entry in entries if entry.state.is_copy or entry.state.read_quickly]
        self.plan = Plan(copied, [Layout(entry, device, None) for entry in entries if entry not in copied], device)
        self._watch_the_steady()


def _parts_of(entry: Entry) -> list[Entry]:
    if entry.scope is Scope.RUN:
        return []
    parts = [replace(entry, key=(*entry.key, name), state=part) for name, part in entry.state.parts.items()]
    return [each for part in parts for each in _parts_of(part)] or [entry]
