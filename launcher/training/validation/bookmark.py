"""Keeps what has been done of a validation that is cut short, so that one longer than the time limit still ends."""

from typing import Any, NamedTuple

import torch
from torch import nn

from launcher.runs.files import publishing
from launcher.session import checkpoints
from launcher.session.identity import check_identity
from launcher.session.plain_state import as_plain
from launcher.session.rank import RankSession
from launcher.training.callbacks import Callback
from launcher.training.job import Job
from launcher.training.objects.snapshot import Snapshot
from launcher.training.tally import Sums


class Place(NamedTuple):
    """How far one rank has come in one validation set."""

    batches: int
    sums: Sums
    has_counted: bool
    evaluator: dict[str, dict[str, Any]]  # the attributes that it has changed


class Bookmark:
    """All ranks make one at the start of a validation. It is as new unless that validation `is_left_over`."""

    def __init__(self, session: RankSession, job: Job, callbacks: list[Callback], is_left_over: bool) -> None:
        self._session, self._path, config = session, session.run.bookmark, session.config
        self._watchers = list(filter(_watches_validation, callbacks))
        self._before = Snapshot(_holder_of(job, self._watchers))
        self._subject = [session.identity, job.progress.step, session.run.code().name]
        self._subject.append(
            config.model_dump_json(include={"params": True, "callbacks": True, "train": {"precision"}})
        )
        self.results: dict[str, float] = {}  # of the sets that are done
        self.finished: list[str] = []
        self.previews: dict[str, Any] = {}
        self._begun: dict[str, Any] = {}
        if not is_left_over:
            self.remove()
        elif session.world.from_first(lambda: self._path.exists() and not checkpoints.damage_in(self._path)):
            self._take(checkpoints.load(self._path))
        self._at_start = self._position()

    def place_in(self, name: str, layout: list[Any]) -> Place:
        """A set starts over if its samples are now divided in another way."""
        if self._begun.get("name") != name or self._begun["layout"] != layout:
            return Place(0, {}, False, {})
        return Place(*self._begun["places"][self._session.world.rank])

    def obstacle(self, evaluator_has_job: bool) -> str | None:
        """Why what this rank has done cannot be kept."""
        if (self._watchers or evaluator_has_job) and self._before.has_changed():
            return "the job or a callback gathers something of its own while it runs"
        return None

    def store(self, name: str, layout: list[Any], places: list[Place], obstacles: list[str]) -> None:
        """On rank 0."""
        session = self._session
        if obstacles:
            session.progress.remark(
                f"A validation that is cut short starts over, as {obstacles[0]}. So it must fit in one time limit."
            )
            self.remove()
            return
        self._begun = {"name": name, "layout": layout, "places": places}
        state = {"subject": self._subject, "results": self.results, "finished": self.finished, "begun": self._begun}
        check_identity(session.run, session.identity)
        with publishing(self._path) as file:
            torch.save(as_plain(state | {"previews": self.previews}), file)
        if self._position() > self._at_start:
            session.progress.note_validated()

    def remove(self) -> None:
        if self._session.world.is_first and self._path.exists():
            check_identity(self._session.run, self._session.identity)
            self._path.unlink()

    def _take(self, state: dict[str, Any]) -> None:
        if state["subject"] == self._subject:
            self.results, self.finished = state["results"], state["finished"]
            self.previews, self._begun = state["previews"], state["begun"]

    def _position(self) -> tuple[int, int]:
        return len(self.finished), sum(batches for batches, *_ in self._begun.get("places", ()))


def _watches_validation(callback: Callback) -> bool:
    kind = type(callback)
    return (kind.on_validation_start, kind.on_validation_end) != (
        Callback.on_validation_start,
        Callback.on_validation_end,
    )


def _holder_of(job: Job, callbacks: list[Callback]) -> nn.Module:
    holder = nn.Module()
    vars(holder).update(job=job, callbacks=callbacks)
    return holder
