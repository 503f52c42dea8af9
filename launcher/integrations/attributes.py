"""What a trainer's model, callbacks and data keep in attributes, and the script in its globals and closures."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from launcher.core.attributes import Attributes, Marks, Place, Values
from launcher.core.plain_values import digest_of
from launcher.core.script import ScriptRank
from launcher.core.script_state import ScriptState
from launcher.integrations.lost import MODEL


class TrainerAttributes(Attributes):
    def __init__(
        self,
        rank: ScriptRank,
        owners: Callable[[], Mapping[str, Any]],
        data: Callable[[], Mapping[str, Any]],
        saved_elsewhere: Callable[[], Iterable[Any]],
        left_out: Collection[str] = (),
    ) -> None:
        script = ScriptState([*owners().values(), *data().values(), *owners()[MODEL].modules()])
        self._contents: dict[Place, tuple[Any, str | None]] = {}  # of data, with its digest
        self._as_made: dict[Place, Any] = {}  # of datasets, from before a change in place
        left_out = (*left_out, *(rank.config.checkpoint.leave_out or ()))
        super().__init__(rank.world, lambda: {**owners(), **script.owners()}, data, saved_elsewhere, left_out)

    def compare_data(self, marks: Marks) -> set[Place]:
        """The lists and arrays of data that have changed in place since the last call. This reads all of them."""
        before, self._contents = self._contents, {}
        for place, mark in marks.items():
            if not (mark.digest or mark.has_state or isinstance(mark.owner, IterableDataset)):
                self._contents[place] = mark.value, digest_of(mark.value)
        same = (place for place, (value, _) in self._contents.items() if place in before and before[place][0] is value)
        found = {place for place in same if self._contents[place][1] != before[place][1]}
        self.changed |= found
        return found

    def settle(self, values: Values) -> None:
        """After a resume that gave it these. What the library has replaced on its way was not assigned."""
        for (path, name), mark in (marks := self.marks()).items():
            is_assigned = values.get(path, {}).get(name, {}).get("kind", "in place") != "in place"
            if mark.digest and not is_assigned and (first := self._first.get((path, name))):
                self._first[path, name] = first._replace(value=mark.value)
        self.compare_data(marks)

    def keep_as_made(self, values: Values) -> None:
        """Before a resume repeats the changes that led to these."""
        for (path, name), mark in self.marks().items():
            if isinstance(mark.owner, Dataset) and values.get(path, {}).get(name, {}).get("kind") == "in place":
                self._as_made[path, name] = mark.value.clone() if isinstance(mark.value, Tensor) else copy(mark.value)

    def of_datasets(self) -> Values:
        marks = {place: mark for place, mark in self.marks().items() if isinstance(mark.owner, Dataset)}
        return self.values(marks, self.changed, is_lasting=True)

    @contextmanager
    def datasets_as(self, then: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
        """As `of_datasets` once gave them, for workers that have been started then and have seen no change since."""
        marks = {place: mark for place, mark in self.marks().items() if isinstance(mark.owner, Dataset)}
        first = {place: self._first[place].value for place in marks.keys() & self._first.keys() & self.changed}
        first |= {place: each for place, each in self._as_made.items() if place in marks}
        now = {place: marks[place] for place in first if first[place] is not marks[place].value}
        for place, mark in now.items():
            vars(mark.owner)[place[1]] = first[place]
        self.load({path: {name: then[path][name] for name in then[path] if (path, name) in now} for path in then})
        yield
        for place, mark in now.items():
            vars(mark.owner)[place[1]] = mark.value
