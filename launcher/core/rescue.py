"""Saves the last finished step when a rank raises, dies or hangs, or when a stop finds a step that will not end."""

import gc
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import google_crc32c

from launcher.config.section import dotted
from launcher.core.attempt import RankAttempt
from launcher.core.checkpointer import Checkpointer
from launcher.core.cuda import Fence, SideStreams, nccl_error_check
from launcher.core.digest import digest
from launcher.core.lines import METRICS, joined_states
from launcher.core.nested import as_plain
from launcher.core.notes import Note, Notes
from launcher.core.registry import Registry, Scope, States, assembled, differences, outline
from launcher.core.signals import keepers_signals
from launcher.core.snapshot import Bits, Plan, Snapshot, Snapshots, StateChanged, TooLarge, as_tensor, filled
from launcher.core.world import World
from launcher.runs.events import read_events
from launcher.runs.protocol import Aborting, CanRescue, Failed, RankEvent, Rescued, Rescuing
from launcher.slurm.environment import node_name

LOOK_SECONDS = 0.5
NOTE_SECONDS = 2.0  # for the notes of ranks that are slower
LONG_STEP_SECONDS = 5.0  # such a step and a save may outlast the scheduler's patience
STUCK_SECONDS = 1.5  # beyond twice the last step's time, after a signal
STALLED_SECONDS = 30.0  # and without one. A script's own timeout may end its ranks with no warning

MARKS_PER_CHECK = 20
MAX_SECONDS = 0.005  # of a mark, unless that is also under
MAX_SHARE = 0.1  # of a step
GPU_BYTES_PER_SECOND = 4e11  # of checksums, for which the host does not wait

log = logging.getLogger(__name__)


class Rescue:
    """All ranks `mark` each moment at which their state is whole. The first and the last rank try to save one."""

    def __init__(
        self,
        attempt: RankAttempt,
        world: World,
        registry: Registry,
        checkpointer: Checkpointer,
        remark: Callable[[str], None],
        step: int,
    ) -> None:
        self._attempt, self._world, self._registry, self._checkpointer = attempt, world, registry, checkpointer
        self._remark, self._is_saver = remark, world.rank in (0, world.size - 1)
        self._snapshots: Snapshots | None = Snapshots(registry, world)
        self._marked: deque[Snapshot] = deque(maxlen=min(world.size, 2))  # the earlier, if a rank's note is missing
        self._notes = Notes(world, remark) if world.size > 1 else None
        self._step = self._saved_step = step  # the last finished, and the last that this has saved
        self._last_mark, self._step_seconds = time.perf_counter(), 0.0
        self._costs: list[float] = []
        self._last_check = self._last_mark
        self.is_stopping = False  # the loop is saving by itself
        self._is_saving = False
        self._saving = threading.RLock()  # a collection inside a save may close the loop, which asks for another
        self._is_over, self._closed = False, threading.Event()
        self._why_not = "the fault came before the state was whole"
        self._streams, self._has_lost_a_peer = SideStreams(), nccl_error_check(world.device)
        self._watcher = threading.Thread(target=self._watch, name="rescue", daemon=True)
        if self._is_saver:
            self._record(CanRescue(rank=world.rank))
            self._watcher.start()

    def mark(self, step: int, moment: str, is_regular: bool) -> bool:
        """Returns whether it has waited for the GPU. A rank that is alone sends nothing, and so may run ahead."""
        start = time.perf_counter()
        if step != self._step:
            self._step, self._step_seconds = step, start - self._last_mark
        self._last_mark = start
        if self._snapshots is None:
            return False
        try:
            snapshot = self._snapshots.take(step, moment, is_regular)
            gpus = snapshot.plan.gpus
            if self._notes:
                start += _send(snapshot, self._notes)
            elif gpus:
                snapshot.fence = Fence(gpus)
            if self._is_saver:
                self._marked.append(snapshot)
            self._costs.append(time.perf_counter() - start)
            if len(self._costs) == MARKS_PER_CHECK:
                self._check_cost(snapshot.plan)
        except TooLarge as error:
            self._snapshots, self._why_not = None, str(error)
            self._marked.clear()
            self._remark(f"Survivors will not save after a fault: {error}.")
            return False
        return bool(gpus and self._notes)

    def before_update(self) -> None:
        with self._saving:
            if self._marked and self._marked[-1].next_update is None:
                fence = Fence(self._marked[-1].plan.gpus)
                for snapshot in self._marked:
                    snapshot.next_update = snapshot.next_update or fence
        if self._is_over:
            self._closed.wait()  # for the supervisor's kill: a step that ended now would be lost

    def save(self, is_final: bool) -> None:
        """Unless this `is_final`, the attempt may yet go on."""
        if not self._is_saver:
            return
        with self._saving:
            if self._is_over or self._is_saving:
                return
            self._is_over, why_not = is_final, None
            step, rank = self._step, self._world.rank
            if not self._is_saved(step):
                self._record(Rescuing(rank=rank))
                try:
                    with self._undisturbed():
                        self._save_the_latest()
                except Exception as error:  # the supervisor shows it. Raised, it would hide the fault itself
                    why_not = (
                        str(error) if isinstance(error, StateChanged) else f"{type(error).__name__}: {error}"[:300]
                    )
                    log.log(
                        logging.INFO if is_final else logging.DEBUG, "Step %d could not be saved: %s.", step, why_not
                    )
            step = self._attempt.steps_before + (step if why_not else self._saved_step)
            self._record(Rescued(rank=rank, step=step, is_final=is_final, why_not=why_not))

    def resign(self, step: int) -> None:
        """The loop has saved its last step, so the supervisor need not wait for this rank after a later fault."""
        self.close()
        if self._is_saver:
            self._record(Rescued(rank=self._world.rank, step=self._attempt.steps_before + step, is_final=True))

    def close(self) -> None:
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join()
        if self._notes:
            self._notes.close()
        self._snapshots = None
        self._marked.clear()

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """By finalizers, which could take the loop's state apart while it is being read."""
        self._is_saving, was_collecting = True, gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            self._is_saving = False
            if was_collecting:
                gc.enable()

    def _check_cost(self, plan: Plan) -> None:
        """Goes by the quickest of some marks, since a busy machine delays any one of them."""
        on_gpu = sum(each.shared_bytes for each in plan.layouts if each.gpus and not each.relies_on_updates)
        cost = min(self._costs) + on_gpu / GPU_BYTES_PER_SECOND
        step_seconds = (time.perf_counter() - self._last_check) / MARKS_PER_CHECK
        self._costs, self._last_check = [], time.perf_counter()
        if cost > max(MAX_SECONDS, MAX_SHARE * step_seconds):
            raise TooLarge(f"noting the state takes {cost / step_seconds:.0%} of each step")

    def _watch(self) -> None:
        """The main thread may be blocked in a collective for ever. Files are read only while it is slow."""
        tried = None
        while not self._closed.wait(LOOK_SECONDS):
            if (still := time.perf_counter() - self._last_mark) < LOOK_SECONDS:
                continue
            has_lost_a_peer = self._has_lost_a_peer()
            if has_lost_a_peer or self._is_aborting():
                self.save(is_final=True)
                if has_lost_a_peer:
                    message = "NCCL has lost its connection to another rank."
                    self._record(Failed(kind="peer", message=message, rank=self._world.rank, node=node_name()))
                return
            if self._step != tried and not self.is_stopping and self._may_be_ended(still):
                tried = self._step
                self.save(is_final=False)

    def _may_be_ended(self, still: float) -> bool:
        if still > 2 * self._step_seconds + STALLED_SECONDS * (1 if self._world.is_first else 2):
            return True
        is_long = self._world.is_first and self._step_seconds > LONG_STEP_SECONDS
        is_slow = is_long or still > 2 * min(self._step_seconds, LONG_STEP_SECONDS) + STUCK_SECONDS
        with suppress(OSError):  # a file server's hiccup: the next look will tell
            return is_slow and bool(self._attempt.signals.noted or keepers_signals())
        return False

    def _is_aborting(self) -> bool:
        with suppress(OSError):
            events = read_events(self._attempt.run.attempt_file(self._attempt.number))
            return any(isinstance(event, Aborting) for event in events)
        return False

    def _is_saved(self, step: int) -> bool:
        if step > self._saved_step and self._attempt.run.checkpoint(step).exists():
            self._saved_step = step
        return step <= self._saved_step

    def _save_the_latest(self) -> None:
        """Raises what is wrong with the latest moment, unless an earlier one can be saved."""
        errors = []
        for snapshot in reversed(list(self._marked)):
            if self._is_saved(snapshot.step):
                break
            try:
                state = self._checkpoint_at(snapshot)
            except StateChanged as error:
                errors.append(error)
                continue
            self._checkpointer.publish_for_survivor(snapshot.step, state, is_recovery=not snapshot.is_regular)
            self._saved_step = snapshot.step
            if self._is_over:  # or the line would pass for a sign of life
                log.info("Saved step %d, the last that all ranks had finished.", snapshot.step)
            return
        raise errors[0] if errors else StateChanged(self._why_not)

    def _checkpoint_at(self, snapshot: Snapshot) -> dict[str, Any]:
        snapshot.check()
        for entry in snapshot.plan.copied:
            if (quickly := entry.state.read_quickly) and digest(quickly()) != digest(entry.read(self._world.device)):
                raise StateChanged(f"{dotted(entry.key)} has gained or replaced something since it was last searched")
        # The step's own stream may be waiting for a collective that will never end.
        with self._streams.after(snapshot.fence or Fence(())):
            own = _note_of(snapshot)
            notes = self._notes_on(snapshot, own)
            shared = {each.layout.entry.key: each.shared_tensors() for each in snapshot.taken()}
            about_the_run = as_plain(assembled(self._registry.read(Scope.RUN)))
        snapshot.check()

        def states_in(note: Note) -> States:
            return note.copies | {key: filled(note.outlines[key], note.own[key], shared[key]) for key in note.own}

        first = states_in(own) | states_in(notes[0])
        per_rank = {each.key for each in snapshot.plan.entries() if each.scope is Scope.PER_RANK}
        others = [{key: state for key, state in states_in(note).items() if key in per_rank} for note in notes[1:]]
        first_outline = outline({key: first[key] for key in per_rank}) if others else {}
        ranks = [[], *(differences(states, first_outline) for states in others)]
        return about_the_run | assembled(first) | {"rank_differences": ranks}

    def _notes_on(self, snapshot: Snapshot, own: Note) -> list[Note]:
        """Of all ranks, in order."""
        if (notes := self._notes) is None:
            return [own]
        ranks, found, deadline = range(self._world.size), {self._world.rank: own}, time.monotonic() + NOTE_SECONDS
        while len(found) < len(ranks) and time.monotonic() < deadline:
            found |= {rank: note for rank in ranks if rank not in found and (note := notes.received(rank, snapshot))}
            time.sleep(0.02)
        for rank, note in found.items():
            if note.replicas != own.replicas:
                pairs = zip(own.own, own.replicas, note.replicas, strict=False)
                name = next((dotted(key) for key, ours, theirs in pairs if ours != theirs), "the state")
                raise StateChanged(f"{name} differs on rank {rank}, and only a rank's small tensors are passed on")
        return [found.get(rank) or self._in_place_of(rank, snapshot, own, notes) for rank in ranks]

    def _in_place_of(self, rank: int, snapshot: Snapshot, own: Note, notes: Notes) -> Note:
        """For a rank that has died in its update. If it has no state of its own, only its last logged values go."""
        is_next = snapshot.moment == "step" and snapshot is not self._marked[0] and not self._has_lost_a_peer()
        last = notes.received(rank, self._marked[0]) if is_next else None
        if last is None or not all(
            note.is_empty_at(key) for key in last.sent if key[0] != METRICS for note in (last, own)
        ):
            raise StateChanged(f"rank {rank} has state of its own, and had not passed it on")
        lines = joined_states([])
        if not own.copies[METRICS, "ended"]:  # or its sums would go on the wrong line
            lines["open"] = last.copies[METRICS, "open"]
        return last._replace(copies=last.copies | {(METRICS, name): part for name, part in lines.items()})

    def _record(self, event: RankEvent) -> None:
        with suppress(OSError):  # the supervisor then waits a little longer, and goes by the checkpoints
            if self._attempt.run.identity() == self._attempt.identity:
                self._attempt.record(event)


def _send(snapshot: Snapshot, notes: Notes) -> float:
    """Returns the seconds for which it has waited for the GPU."""
    plan, results, waited = snapshot.plan, snapshot.results, 0.0
    if plan.gpus:
        results = results.copy()
        for own, shared in zip(plan.own, plan.shared, strict=True):
            results[own] = map(_on_its_way, results[own])
            results[shared] = (_on_its_way(_summed(each)) for each in results[shared])
        snapshot.fence, start = Fence(plan.gpus), time.perf_counter()
        snapshot.fence.wait()
        waited = time.perf_counter() - start
    snapshot.replicas = [sum(map(_as_number, results[shared])) for shared in plan.shared]
    notes.send(snapshot, results)
    return waited


def _on_its_way(bits: Bits) -> Bits:
    return bits if isinstance(bits, bytes) else bits.to("cpu", non_blocking=True)


def _summed(bits: Bits) -> Bits:
    return bits if isinstance(bits, bytes) else bits.sum(dtype=bits.dtype)


def _as_number(bits: Bits) -> int:
    return google_crc32c.value(bits) if isinstance(bits, bytes) else int(bits.sum(dtype=bits.dtype))


def _note_of(snapshot: Snapshot) -> Note:
    """With all its entries, whatever their scope."""
    taken = snapshot.taken()
    return Note(
        snapshot.copies(),
        {each.layout.entry.key: each.layout.outline for each in taken},
        {each.layout.entry.key: [*map(as_tensor, each.own)] for each in taken},
        snapshot.replicas,
    )
