"""Follows every DataLoader of a rank, and puts each back in its place at a resume."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from launcher.core.instances import instances
from launcher.core.random_state import Generator, without_drawing
from launcher.core.rank import Rank
from launcher.core.registry import Scope, State, is_stateful
from launcher.data import origins, workers
from launcher.data.counting import Appetite, mind_wrappers
from launcher.data.feed import Feed, Followed, ReadAgain, Stateful
from launcher.data.held import Values, epochs
from launcher.data.passes import Saved
from launcher.data.place import Batches, Follower, Handle, Place, base_of, can_follow, description_of, prepared_kinds
from launcher.data.trail import OtherItems
from launcher.errors import UserError

KEY = "data"

_HANDLE = "_launcher_handle"
_THREADS = "threads"


class Loaders:
    """Make it early, `resume` it as the loop begins, and `close` it. Going on in a pass moves no global generator.

    A loop that knows its training data takes each pass from `batches`. Any other loader is known by its description.
    """

    _latest: ClassVar["Loaders | None"] = None

    def __init__(self, rank: Rank, generators: Collection[Generator] = ()) -> None:
        """`generators` are those that the loop restores by itself."""
        if Loaders._latest:  # of a loop that never ran
            Loaders._latest.close()
        Loaders._latest = self
        self._follower = Handle.follower = Follower()
        self._rank, self._generators = rank, generators
        self._places: dict[int, Place] = {}  # by their loaders' ids
        self._fed: dict[str, Place] = {}
        self._feeds: dict[str, Feed] = {}  # the open ones
        self._firsts: dict[str, Values] = {}
        self._saved_places: dict[str, Saved] = {}  # these three until they are taken up
        self._saved_fed: dict[str, Saved] = {}
        self._saved_feeds: dict[str, Saved] = {}
        self._first_step = self._ranks_before = -1
        self._appetite = Appetite()
        self._positions: dict[str, int] = {}  # at which passes were taken up
        self._made_before: Collection[Any] = ()  # the loaders that were there as the loop began again
        self._is_waiting = False  # with a pass, since a saved one will take its place
        self._is_reading_again = False
        self._hooks = ExitStack()
        for kind in (DataLoader, *prepared_kinds()):
            self._replace(kind, "__iter__", self._hook_on_iter(vars(kind)["__iter__"]))
        self._replace(workers.LoaderIterator, "__next__", self._hook_on_next())
        rank.register(KEY, State(self._state, is_copy=True), Scope.PER_RANK)

    def resume(self) -> None:
        """Call it between the rank's `load` and `begin`."""
        rank = self._rank
        if not (saved := rank.saved.get(KEY)):
            return
        if saved.get(_THREADS) and _THREADS not in rank.config.checkpoint.leave_out:
            raise UserError(
                f"Another thread reads a DataLoader, which therefore cannot go on from step {rank.step}. Take batches "
                "in the loop's own thread, or through session.batches. If its place does not matter, resume with "
                f"checkpoint.leave_out=[{_THREADS}]."
            )
        self._saved_fed, self._saved_feeds = dict(saved["fed"]), dict(saved["feeds"])
        self._first_step, self._saved_places = rank.step, dict(saved["places"])
        self._appetite.state = saved.get("taken", {})
        for place in self._places.values():
            place.taken = 0
        self._ranks_before = len(rank.saved["rank_differences"])
        if not any(feed["kind"] == ReadAgain.kind for feed in self._saved_feeds.values()):  # that has to come first
            self._take_up(saved["places"])

    def batches(self, loader: Any, name: str = "train", used: Callable[[], int] | None = None) -> Feed:
        """In place of `iter(loader)`. A loop that fetches ahead says with `used` how many batches it has trained on."""
        self.end(name)
        saved_place, saved = self._saved_fed.pop(name, None), self._saved_feeds.pop(name, None)
        inner = _inside(loader)[0] if type(loader) is enumerate else loader
        if workers.is_plain_iterator(inner):
            inner = self._adopt(inner)
        place = inner.batches.place if type(inner) is Handle else self._place_of(loader, name, bool(saved_place))
        if (earlier := self._fed.get(name)) and earlier is not place:
            earlier.is_fed = False
        self._fed[name], place.is_fed = place, True
        if saved and saved_place and (self._rank.has_same_ranks or saved["done"] or saved["kind"] == Followed.kind):
            with self._going_on("The loader"):
                feed = self._resume_feed(loader, inner, place, saved, saved_place, used)
        else:
            if saved_place and inner is loader and type(inner) is not Handle:
                with self._going_on("The loader"):
                    place.go_on_between_passes(loader, saved_place, self._rank.has_same_ranks)
            feed = self._start_feed(loader, inner, place, used)
        if saved and saved["kind"] == ReadAgain.kind and not isinstance(feed, ReadAgain):
            self._take_up(self._saved_places)
        self._feeds[name], feed.source = feed, loader
        return feed

    def end(self, name: str = "train") -> None:
        if feed := self._feeds.pop(name, None):
            feed.close()

    def forget(self, name: str = "train") -> None:
        """Says that the next pass is over a new loader, which gets nothing of the one that was saved."""
        if name not in self._saved_feeds:
            self._saved_fed.pop(name, None)

    def is_new(self, loader: Any) -> bool:
        """Whether a DataLoader was made after `resume`."""
        return isinstance(loader, DataLoader) and loader not in self._made_before

    def end_step(self) -> None:
        """For a loop that takes its batches out of sight."""
        places = [place for place in self._places.values() if place.taken]
        if self._rank.step == self._first_step:
            self._refuse_changed_loaders()
            for place in places:
                self._appetite.refuse_skipping(place.name, place.taken, self._positions.get(place.name, 0))
        for place in places:
            self._appetite.note(place.name, place.taken)
            place.taken = 0

    def close(self) -> None:
        if Loaders._latest is self:
            Loaders._latest = Handle.follower = None
        self._hooks.close()
        for name in list(self._feeds):
            self.end(name)

    def _refuse_changed_loaders(self) -> None:
        """A pass that nobody has taken up in the first step, beside one that is new."""
        new = [place for place in self._places.values() if place.open and not place.is_restored]
        for place, (name, saved) in itertools.product(new, self._saved_places.items()):
            is_alike = place.site == saved["site"] and name.partition(" (")[0] == place.name.partition(" (")[0]
            if saved["open"] and is_alike and place.name not in self._saved_places:
                raise UserError(
                    f"The run was inside a pass over {name}, but now reads {place.name}. "
                    "Undo the change to the data, or start a new run."
                )

    def _state(self) -> dict[str, Any]:
        fed, feeds = dict(self._saved_fed), dict(self._saved_feeds)
        for name, place in self._fed.items():
            fed[name] = place.state()
        for name, feed in self._feeds.items():
            feeds[name] = feed.state()
        state = {"places": self._state_of_places(), "fed": fed, "feeds": feeds, "taken": self._appetite.state}
        return state | {_THREADS: True} if self._follower.has_other_readers and not fed else state

    def _state_of_places(self) -> dict[str, Any]:
        places = {place.name: place.state() for place in list(self._places.values()) if not place.is_fed}
        return places | self._saved_places

    def _start_feed(self, loader: Any, inner: Any, place: Place, used: Callable[[], int] | None) -> Feed:
        if type(inner) is Handle or self._is_hooked(loader):
            items = iter(loader)
            followed = Followed(place, used)
            followed.follow(items, (inner if type(inner) is Handle else items).batches)
            return followed
        if is_stateful(base_of(loader)):
            (stateful := Stateful(place, used)).start(loader)
            return stateful
        (other := ReadAgain(place, used)).start(loader, self._state_of_places())
        return other

    def _resume_feed(
        self, loader: Any, inner: Any, place: Place, saved: Saved, saved_place: Saved, used: Callable[[], int] | None
    ) -> Feed:
        has_same_ranks, kind = self._rank.has_same_ranks, saved["kind"]
        if kind == Followed.kind and (type(inner) is Handle or self._is_hooked(loader)):
            self._is_waiting = True
            handle = inner if type(inner) is Handle else iter(loader)
            self._is_waiting, followed = False, Followed(place, used)
            followed.follow(handle, handle.batches)
            if saved_place["open"]:
                handle.batches.resume(saved_place["open"][-1], saved_place, has_same_ranks)
            else:  # Accelerate's had not started
                place.go_on_between_passes(loader, saved_place, has_same_ranks)
            current = handle.batches.current
            followed.done = saved["done"] if has_same_ranks or not current else current.batches_skipped()
            if type(loader) is enumerate:
                followed.follow(enumerate(handle, _inside(loader)[1] + followed.done), handle.batches)
            return followed
        if not has_same_ranks:
            raise OtherItems("only a DataLoader with a DistributedSampler can share out the rest of an epoch")
        place.take_over(saved_place, has_same_ranks)
        feed: Stateful | ReadAgain
        if kind == Stateful.kind and is_stateful(base_of(loader)):
            place.restore(saved_place, has_same_ranks)
            (feed := Stateful(place, used)).start(loader, saved)
        elif kind == ReadAgain.kind:
            now, self._is_reading_again = self._saved_places, True
            self._take_up(saved["start"]["places"])
            before = {each.name: (each.last, each.last and each.last.done) for each in self._places.values()}
            (feed := ReadAgain(place, used)).resume(loader, saved, saved_place)
            read = [each for each in self._places.values() if each.last]
            inside = {each.name for each in read if before.get(each.name) != (each.last, each.last and each.last.done)}
            self._is_reading_again = False
            self._take_up({name: state for name, state in now.items() if name not in inside})
        else:
            raise OtherItems(f"it is now a {type(loader).__name__}, which keeps its place in another way")
        place.restore(saved_place, has_same_ranks)
        return feed

    def _take_up(self, saved_places: Saved) -> None:
        """Restores what can be told by now. The rest waits for its loader's next pass."""
        self._saved_places = dict(saved_places)
        if not saved_places and (self._saved_feeds or not self._saved_fed):
            return
        loaders = instances(DataLoader, *prepared_kinds())
        iterators = filter(workers.is_plain_iterator, instances(workers.LoaderIterator))
        loaders += [self._adopt(each).loader for each in iterators if workers.is_unseen(each)]
        self._made_before = weakref.WeakSet(loaders)
        loaders = [*{id(each): each for each in loaders if hasattr(each, "collate_fn") and can_follow(each)}.values()]
        descriptions = list(map(description_of, loaders))
        for loader, description in zip(loaders, descriptions, strict=True):
            if id(loader) in self._places or (descriptions.count(description) == 1 and description in saved_places):
                self._take_up_place(loader, self._place_of(loader, ""))

    def _take_up_place(self, loader: Any, place: Place) -> None:
        if place.is_fed or not (saved := self._saved_places.get(place.name)):
            return
        with self._going_on(place.name):
            if not saved["open"]:
                place.go_on_between_passes(loader, self._saved_places.pop(place.name), self._rank.has_same_ranks)
            for batches, saved_pass in origins.paired(place.open, saved["open"]):
                if batches.origin["rounds"] < saved_pass["origin"]["rounds"]:
                    batches.end_early()
                else:
                    self._resume_pass(batches, saved_pass, saved)

    def _resume_pass(self, batches: Batches, saved_pass: Saved, saved: Saved) -> None:
        place, done_before = batches.place, batches.done
        left = self._saved_places.pop(place.name, saved)["open"]
        if left := [each for each in left if each is not saved_pass and each["origin"]["is_generator"]]:
            self._saved_places[place.name] = {**saved, "open": left}  # those ask for their passes themselves
        told = epochs(place.held.read())
        batches.resume(saved_pass, saved, self._rank.has_same_ranks)
        if saved_pass["outer"] and not self._is_reading_again:
            self._positions[place.name] = saved_pass["outer"]
            mind_wrappers(batches, batches.done - done_before)
        place.restored_epochs = {path: each for path, each in epochs(saved["now"]).items() if each != told.get(path)}

    def _replace(self, kind: type, name: str, hook: Any) -> None:
        self._hooks.callback(setattr, kind, name, vars(kind)[name])
        setattr(kind, name, hook)

    def _is_hooked(self, loader: Any) -> bool:
        return can_follow(loader) and getattr(type(loader).__iter__, "is_hook", False)

    def _is_following(self) -> bool:
        return Loaders._latest is self and self._follower.is_here() and (KEY,) in self._rank.registry.entries

    def _hook_on_iter(self, plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def __iter__(loader: Any) -> Any:
            if not (self._is_following() and can_follow(loader)):
                return plain(loader)
            return self._begin_pass(loader, plain)

        __iter__.is_hook = True  # type: ignore[attr-defined]
        return __iter__

    def _hook_on_next(self) -> Callable[[Any], Any]:
        def __next__(iterator: Any) -> Any:
            if handle := vars(iterator).get(_HANDLE):
                return next(handle)
            if self._is_following() and workers.is_plain_iterator(iterator):
                return next(self._adopt(iterator))
            self._follower.note_reader()
            return workers.plain_next(iterator)

        return __next__

    def _adopt(self, iterator: Any) -> Handle:
        """One that the script had made before anything was followed."""
        if _HANDLE not in vars(iterator):
            loader, origin = workers.loader_of(iterator), origins.of_caller(self._rank.has_begun)
            batches = Batches(self._place_of(loader, origin["site"]), loader, origin, iter)
            batches.start(iterator)
            vars(iterator)[_HANDLE] = Handle(batches, loader)
        return vars(iterator)[_HANDLE]

    def _begin_pass(self, loader: Any, plain: Callable[[Any], Any]) -> Iterator[Any]:
        origin = origins.of_caller(self._rank.has_begun, is_new_pass=True)
        place = self._place_of(loader, origin["site"])
        saved = None if place.is_fed else self._saved_places.get(place.name)
        if saved and origins.is_finished_round(origin, saved, self._saved_places.values()):
            return iter(())
        last = place.last
        origin["is_renewed"] = bool(
            last and last.origin["is_in_loop"] and last.current and not last.current.is_finished
        )
        handle = Handle(batches := Batches(place, loader, origin, plain), loader)
        if saved:
            others = [each for each in self._places.values() if each.is_restored and each is not place]
            with self._going_on(place.name, [one for each in others for one in each.held.generators()]):
                if saved_pass := origins.continued(origin, saved["open"], self._rank.step == self._first_step):
                    self._resume_pass(batches, saved_pass, saved)
                    return handle
                del self._saved_places[place.name]
                if saved["passes"] > 1 or loader in self._made_before:  # or else it is made anew for each pass
                    place.go_on_between_passes(loader, saved, self._rank.has_same_ranks)
        if not self._is_waiting:
            place.check_epochs()
            batches.start()
        return handle

    def _place_of(self, loader: Any, site: str, was_fed: bool = False) -> Place:
        if place := self._places.get(id(loader)):
            return place
        if not can_follow(loader):
            fed = self._fed.get(site)
            is_same = fed and fed.source is loader
            place = fed if fed and is_same else Place(site, loader, site, self._firsts, self._rank.progress.tick)
            place.source = loader
            return place
        description, taken = description_of(loader), {each.name for each in self._places.values()}
        names = (description + f", number {number}" * (number > 1) for number in itertools.count(1))
        free = list(itertools.islice((name for name in names if name not in taken), len(self._saved_places) + 1))
        if was_fed:  # so none of the other saved places is its own, even if that has the same description
            free = [name for name in free if name not in self._saved_places]
        name = next((name for name in free if self._saved_places.get(name, {}).get("site") == site), free[0])
        place = self._places[id(loader)] = Place(name, loader, site, self._firsts, self._rank.progress.tick)
        weakref.finalize(loader, self._places.pop, id(loader), None).atexit = False
        return place

    @contextmanager
    def _going_on(self, name: str, in_use: Collection[Generator] = ()) -> Iterator[None]:
        """Generators that are `in_use` have been restored, and may have moved on since."""
        rank = self._rank
        try:
            with without_drawing([*self._generators, *in_use]):
                yield
        except OtherItems as error:
            if rank.has_same_ranks:
                fix = "Undo the change to the data, seed all that it draws from, or start a new run."
            else:
                fix = f"Resume on {self._ranks_before} ranks, as before."
            raise UserError(
                f"{name[0].upper()}{name[1:]} cannot go on from step {self._first_step}: {error}. {fix}"
            ) from None


def _inside(numbered: Any) -> tuple[Any, int]:
    """The iterator in an `enumerate`, and its next number."""
    return numbered.__reduce__()[1]
