"""Brings a trainer that has just started back to where it was, in all that its library's checkpoint does not hold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from launcher.core.attributes import Mark, Marks, name_of
from launcher.core.ddp_buckets import DdpBuckets
from launcher.core.modes import Modes
from launcher.core.nested import as_plain, from_plain, map_tensors
from launcher.core.random_state import Generator, get_random_state, random_state, set_random_state
from launcher.core.registry import Scope, State, is_stateful
from launcher.core.script import ScriptRank
from launcher.integrations.attributes import TrainerAttributes
from launcher.integrations.lost import LostObjects
from launcher.integrations.wrapping import keeping_files
from launcher.runs.events import write_kept

_LATEST = "latest"


class Replay:
    """Hooks at an epoch's start make things that no checkpoint can hold: a loader, a loss, a scheduler, a teacher.

    So a resume calls them again, with the attributes and random state that they had then. It does so for the epoch that
    it goes on in, and for each earlier one whose start made something that is still in use.
    """

    def __init__(
        self,
        rank: ScriptRank,
        model: nn.Module,
        attributes: TrainerAttributes,
        position: State,
        parts: Callable[[], Mapping[str, Any]],
    ) -> None:
        """`position` is the trainer's counters. `parts` are its objects that a hook may replace."""
        self._rank, self._model, self._attributes = rank, model, attributes
        self._position, self._parts = position, parts
        self._ddp: DistributedDataParallel | None = None
        self.lost = LostObjects(model)
        self._modes = Modes({"model": model})
        self._calls: list[dict[str, Any]] = []  # in their order, each with what it is kept for

    @contextmanager
    def training(self, wrapped: nn.Module) -> Iterator[None]:
        """Registers what both trainers have, and restores DDP's buckets."""
        rank, buckets = self._rank, DdpBuckets({"model": wrapped})
        self._ddp = wrapped if isinstance(wrapped, DistributedDataParallel) else None
        self.lost.look(marks := self._attributes.marks(), is_repeated=True)
        self._attributes.compare_data(marks)
        rank.register("buckets", buckets.state(), Scope.FIRST_RANK)
        rank.register("random", random_state(dict), Scope.PER_RANK)
        rank.register("replay", State(self._state_dict, places_tensors=True), Scope.PER_RANK)
        rank.restore()
        with buckets.watching(), closing(self.lost):
            yield

    def record(self, name: str, call: Callable[[], Any]) -> Any:
        before, objects = self._attributes.marks(), self._objects()
        state = self._state(before, is_lasting=True) | {"random": as_plain(get_random_state())}
        result = call()
        after = self._attributes.marks()
        owners = {id(mark.owner) for mark in before.values()}
        touched = {
            key for key, mark in after.items() if id(mark.owner) in owners and mark.differs_from(before.get(key))
        }
        touched |= self._attributes.compare_data(after)
        self.lost.look(after, is_repeated=True)
        values = self._attributes.values(after, touched, is_lasting=True)
        made = {".".join(key) for key in touched if _is_another_object(after[key], before.get(key))}
        made |= {key for key, each in self._objects().items() if each is not objects.get(key)}
        made = {f"{_LATEST} {name}"}.union(*self._rank.world.gather(sorted(made)))  # all ranks repeat the same calls
        earlier = (each | {"made": sorted({*each["made"]} - made)} for each in self._calls)
        self._calls = [each for each in earlier if each["made"]]
        self._calls.append({"name": name, "before": state, "values": values, "made": sorted(made)})
        return result

    def repeat(self, calls: Mapping[str, Callable[[], Any]], is_in_epoch: bool) -> None:
        saved = self._rank.saved["replay"]["calls"]
        self._calls = map_tensors(lambda tensor, key: tensor.clone(), saved)  # out of the checkpoint's file
        self._attributes.keep_as_made(self._rank.saved["replay"]["now"]["attributes"]["values"])
        for each in self._calls:
            if is_in_epoch or each["made"] != [f"{_LATEST} {each['name']}"]:
                self._load(each["before"])
                set_random_state(from_plain(each["before"]["random"]))
                with keeping_files():
                    calls[each["name"]]()
                self.lost.check()
                self._attributes.load(each["values"])
                self._rank.progress.tick()

    def finish(self, is_strict: bool = True) -> None:
        saved = self._rank.saved["replay"]
        self._load(saved["now"], is_strict)
        self._attributes.settle(saved["now"]["attributes"]["values"])
        if self._ddp:
            self._ddp.require_forward_param_sync = saved["sends_buffers"]

    def _state_dict(self) -> dict[str, Any]:
        self.lost.check()
        now = self._state(self._attributes.marks(), is_lasting=False)
        if self._rank.world.is_first:
            values = now["attributes"]["values"]
            write_kept(self._rank.run, sorted(name_of((path, name)) for path in values for name in values[path]))
        return {
            "calls": self._calls,
            "now": now,
            "sends_buffers": getattr(self._ddp, "require_forward_param_sync", True),
        }

    def _state(self, marks: Marks, is_lasting: bool) -> dict[str, Any]:
        position = as_plain(self._position.read(), convert=lambda tensor, key: tensor.detach().to("cpu", copy=True))
        self._attributes.compare_data(marks)
        attributes = self._attributes.state_dict(marks, is_lasting)
        lost = self.lost.state_dict(marks, attributes["values"])
        return {"attributes": attributes, "lost": lost, "modes": self._modes.state_dict(), "position": position}

    def _load(self, state: Mapping[str, Any], is_strict: bool = False) -> None:
        assert self._position.load
        self._position.load(from_plain(map_tensors(lambda tensor, key: tensor.clone(), state["position"])))
        self._attributes.load(**state["attributes"], is_strict=is_strict)
        self._modes.load_state_dict(state["modes"])
        self.lost.guard(self._attributes.marks(), state["lost"])

    def _objects(self) -> dict[str, Any]:
        objects = dict(self._parts()) | dict(self._model.named_parameters())
        for name, module in self._model.named_modules():
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            objects |= {name: module} | {f"{name} hook {index}": hook for index, hook in enumerate(hooks)}
        return objects


def _is_another_object(mark: Mark, earlier: Mark | None) -> bool:
    is_made_by_hook = not mark.digest or is_stateful(mark.value) or isinstance(mark.value, Generator)
    return is_made_by_hook and not (earlier and earlier.value is mark.value)
