"""Saves and restores what a Session's loop keeps in its variables, and in the objects that those lead to."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler

from launcher.core.attributes import Attributes, Place, name_of
from launcher.core.iterators import Iterators
from launcher.core.nested import tensors_in, value_at
from launcher.core.objects import Objects
from launcher.core.owners import is_named
from launcher.core.pipelines import Pipelines
from launcher.core.random_state import without_drawing
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.core.script_state import ScriptState
from launcher.core.variables import Frames
from launcher.core.watch import NOTHING, Watch, completed, without_generators
from launcher.errors import UserError

KEY, ITERATORS, PIPELINES = "variables", "iterators", "pipelines"


class LoopVariables:
    def __init__(self, rank: ScriptRank, objects: Objects) -> None:
        self._rank, self._objects = rank, objects
        self._frames: Frames | None = None
        self._watch: Watch | None = None
        self._iterators: Iterators | None = None
        self._pipelines: Pipelines | None = None
        self._attributes: Attributes | None = None
        rank.register(KEY, State(lambda: NOTHING, is_copy=True), Scope.PER_RANK)
        for key in (ITERATORS, PIPELINES):
            rank.register(key, State(dict, is_copy=True), Scope.PER_RANK)

    def begin(self, beside: Mapping[str, Iterator[Any]]) -> None:
        """In the loop's first call for an item. What differs from now on has changed. `beside` is zipped with it."""
        rank, left_out = self._rank, self._rank.config.checkpoint.leave_out
        # Before a later training, an undisturbed run has the earlier one's temporaries, and a resumed one has not.
        self._frames = Frames(with_dead=not rank.attempt.steps_before)
        self._script = ScriptState(self._objects.all_saved, within={*self._frames.owners()})
        self._attributes = self._follow()
        beside = {name: each for name, each in beside.items() if not is_named("", name, left_out)}
        self._iterators = Iterators(rank, self._holders_of_iterators, beside, self._objects.all_saved)
        if self._iterators.owners:  # so that their arguments count as unchanged
            self._attributes = self._follow()
        self._watch = Watch(rank, self._attributes)
        rank.register(KEY, replace(self._watch.state(), refresh=self._refresh), Scope.PER_RANK)
        rank.register(ITERATORS, State(partial(getattr, self._iterators, "state"), is_copy=True), Scope.PER_RANK)
        self._pipelines = Pipelines(rank, self._iterators.found, self._saved)
        self._pipelines.restore(rank.saved.get(PIPELINES, {}))
        rank.register(PIPELINES, State(partial(getattr, self._pipelines, "state"), is_copy=True), Scope.PER_RANK)

    def enter_batches(self) -> None:
        if self._frames and self._watch and (self._frames.enter_inner() or self._watch.replacements.changed_loaders()):
            self._watch.search()

    def leave_batches(self) -> None:
        if self._frames and self._watch and self._frames.leave_inner():
            self._watch.search()

    def copy(self) -> dict[str, Any]:
        assert self._frames and self._watch and self._iterators
        self._frames.owners()
        if self._iterators.update():
            self._watch.search()
        return self._watch.copy() | {ITERATORS: self._iterators.state}

    def wind_iterators(self) -> None:
        """Call it before the objects and variables are restored, since a generator may change them on its way."""
        self._wind(self._rank.saved.get(ITERATORS), self._rank.saved.get(KEY, NOTHING))

    def restore(self) -> None:
        if saved := self._rank.saved.get(KEY):
            self._load(saved, is_strict=True)
            self._mind_other_ranks()

    def refuse_outer_loops(self) -> None:
        """Those around `steps`, as in `for epoch in range(10): for batch, step in zip(loader, steps)`."""
        assert self._frames
        saved = self._rank.saved.get(KEY, NOTHING)["values"]
        for (path, name), now in self._frames.outer_counts().items():
            then = saved.get(path, {}).get(name, {}).get("value", now)
            if then != now and not is_named(path, name, self._rank.config.checkpoint.leave_out):
                raise UserError(
                    f"The loop around session.steps() was at {name} = {then}, and would start again at {now}. Start it "
                    "from session.step and resume with --new-code, or use session.epochs() in a new run."
                )

    def restore_as_at_top(self, top: Mapping[str, Any] | None, is_between_epochs: bool) -> None:
        """For the lines above the inner loop, which run again."""
        if saved := self._rank.saved.get(KEY):
            if is_between_epochs:
                self.wind_iterators()
                self._load(saved, is_strict=False)
            elif top:
                self._wind(top["variables"].get(ITERATORS), at_top := completed(top["variables"], saved))
                self._load(at_top, is_strict=False)

    def after_step(self, data: Any) -> None:
        if self._pipelines:
            self._pipelines.after_step(data)
        if self._watch:
            self._watch.check()

    def check_at_end(self) -> None:
        if self._watch:
            self._watch.check_at_end()

    def close(self) -> None:
        self._frames = self._watch = self._iterators = self._pipelines = self._attributes = None

    def _follow(self) -> Attributes:
        rank, going_on_with_their_loader = self._rank, (IterableDataset, Sampler)
        left_out = rank.config.checkpoint.leave_out
        return Attributes(rank.world, self._owners, dict, self._saved_elsewhere, left_out, going_on_with_their_loader)

    def _owners(self) -> dict[str, Any]:
        owners = {**self._objects.modules, **self._script.owners(), **(self._frames.owners() if self._frames else {})}
        if self._iterators:
            self._iterators.update()
            owners |= self._iterators.owners
        return owners

    def _saved(self) -> list[Any]:
        marks = self._follow().marks(is_thorough=False).values()
        return [*self._saved_elsewhere(), *(mark.value for mark in marks if not isinstance(mark.value, DataLoader))]

    def _holders_of_iterators(self) -> list[tuple[Place, Any]]:
        return self._attributes.iterators if self._attributes else []

    def _refresh(self) -> None:
        if self._frames and self._watch and self._iterators:
            self._frames.owners(), self._script.owners()
            has_others = self._iterators.update()
            self._watch.refresh()
            if self._iterators.update() or has_others:
                self._watch.search()

    def _wind(self, positions: Mapping[str, Any] | None, variables: Mapping[str, Any]) -> None:
        if self._iterators and positions:
            with without_drawing(self._objects.generators.values()):
                self._iterators.restore(positions, lambda: self._load(variables, is_strict=False))

    def _load(self, saved: Mapping[str, Any], is_strict: bool) -> None:
        assert self._watch
        self._watch.load(saved if self._rank.has_same_ranks else without_generators(saved), is_strict)

    def _saved_elsewhere(self) -> Iterator[Any]:
        yield from (*self._objects.all_saved, *self._objects.generators.values())
        for module in self._objects.modules.values():
            yield from (*module.modules(), *module.parameters())

    def _mind_other_ranks(self) -> None:
        """All have got rank 0's."""
        rank = self._rank
        differing = [key for own in rank.saved["rank_differences"] for key, _ in own if key[0] == KEY and key[3:]]
        if rank.has_same_ranks or not differing:
            return
        is_in_a_pass = any(each["open"] for each in rank.saved["data"]["places"].values())
        for key in differing if is_in_a_pass else ():
            if any(each.dim() for each in tensors_in(value_at(rank.saved, key[:4])).values()):
                raise UserError(
                    f"{name_of(key[2:4])} may hold a batch that was fetched ahead, which other ranks cannot share out. "
                    f"Resume on {len(rank.saved['rank_differences'])} ranks, as before."
                )
        names = sorted({name_of(key[2:4]) for key in differing})
        rank.progress.remark(f"All ranks got rank 0's {' and '.join(names)}.")
