"""Keeps what has been done of a validation that is cut short, so that one longer than the time limit still ends."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from launcher.core import checkpoints
from launcher.core.attributes import Attributes, name_of
from launcher.core.digest import exact_digest
from launcher.core.lines import Sums
from launcher.core.nested import as_plain, from_plain
from launcher.core.rank import Rank
from launcher.errors import UserError
from launcher.job.model.model import Model
from launcher.job.world import gather_objects_on_first
from launcher.runs.files import publishing


class Place(NamedTuple):
    """How far one rank has come in one validation set."""

    batches: int
    sums: Sums
    has_counted: bool
    evaluator: dict[str, Any]  # what has changed in it


FORMAT = 2
START = Place(0, {}, False, {})


class Bookmark:
    """All ranks make one at the start of a validation. It is as new unless that validation `is_left_over`.

    It also keeps what the validation has changed in the job and its callbacks, which later batches may depend on.
    """

    def __init__(self, rank: Rank, model: Model, is_left_over: bool) -> None:
        self._rank, self._path, config = rank, rank.run.bookmark, rank.config
        self._model, self._job = model, model.job
        settings = config.model_dump_json(include={"params": True, "callbacks": True, "train": {"precision"}})
        self._subject = [rank.attempt.identity, model.job.progress.step, rank.run.code().name, settings]
        self._is_left_over = is_left_over
        self.results: dict[str, float] = {}  # of the sets that are done
        self.finished: list[str] = []
        self.previews: dict[str, Any] = {}
        self._places: list[Place] = []  # of each rank, in the set that has been begun
        self._layout: list[Any] = []
        self._at_start = self._position()

    def open(self, layout: list[Any]) -> None:
        """`layout` is what decides how samples are divided. With another, the set that was begun starts over."""
        world, self._layout = self._rank.world, layout
        self._attributes = self._model.attributes_from_now()
        self._buffers = {name: exact_digest(buffer) for name, buffer in self._job.named_buffers()}
        if not self._is_left_over:
            self.remove()
        elif world.from_first(lambda: self._path.exists() and not checkpoints.damage_in(self._path)):
            state = _upgraded(torch.load(self._path, weights_only=True))
            has_same_layout = state["layout"] == layout
            if state["subject"] != self._subject or (any(state["changes"]) and not has_same_layout):
                return
            self.results, self.finished, self.previews = from_plain(state["done"])
            if has_same_layout:
                self._places = [Place(*place) for place in state["places"]]
                if changes := state["changes"][world.rank]:
                    self._attributes.load(changes["attributes"])
                    self._job.load_state_dict(changes["buffers"], strict=False)
            self._at_start = self._position()

    def take_place(self) -> Place:
        """In the first set that is not finished."""
        places, self._places = self._places, []
        return places[self._rank.world.rank] if places else START

    def store(self, place: Callable[[], Place]) -> None:
        """All ranks call it. `place` raises a `UserError` if what this rank has done cannot be kept."""
        rank = self._rank
        try:
            own: Any = place(), self._changes()
        except UserError as error:
            own = str(error).partition(". ")[0].lstrip(".")
        gathered = gather_objects_on_first(rank.world, own)
        if obstacles := [each for each in gathered if isinstance(each, str)]:
            rank.progress.remark(
                f"A validation that is cut short starts over, as {obstacles[0]}. So it must fit in one time limit."
            )
            self.remove()
        elif gathered:
            self._places, changes = map(list, zip(*gathered, strict=True))
            state = {
                "format": FORMAT,
                "subject": self._subject,
                "layout": self._layout,
                "places": self._places,
                "changes": changes,
            }
            rank.attempt.check_identity()
            with publishing(self._path) as file:
                torch.save(as_plain(state | {"done": (self.results, self.finished, self.previews)}), file)
            if self._position() > self._at_start:
                rank.progress.note_validated()

    def remove(self) -> None:
        if self._rank.world.is_first and self._path.exists():
            self._rank.attempt.check_identity()
            self._path.unlink()

    def _changes(self) -> dict[str, Any]:
        now = self._job.named_buffers()
        buffers = {name: each.cpu() for name, each in now if exact_digest(each) != self._buffers.get(name)}
        attributes = changes_in(self._attributes)
        return {"attributes": attributes, "buffers": buffers} if attributes or buffers else {}

    def _position(self) -> tuple[int, int]:
        return len(self.finished), sum(place.batches for place in self._places)


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The first format listed changes in another way. With more than an evaluator's on the CPU, it starts over."""
    for index, (*done, old) in enumerate(() if "format" in state else state["places"]):
        values: dict[str, Any] = {}
        for path, name, value, on_cpu, _ in old.get("attributes", ()):
            values.setdefault(f"the evaluator.{path}".rstrip("."), {})[name] = {"kind": "assigned", "value": value}
            if not all(on_cpu):
                state["subject"] = None
        if old.get("generators") or any(state["changes"]):
            state["subject"] = None
        state["places"][index] = *done, values
    return state


def changes_in(attributes: Attributes) -> dict[str, Any]:
    """Raises a `UserError` for one that cannot be saved."""
    values = attributes.state_dict(attributes.marks())["values"]
    for place, description in attributes.replaced.items():
        raise UserError(f"{name_of(place)} is a {description}")
    return as_plain(values)
