"""The code and data that a loop puts in the place of others. No checkpoint holds them, so a resume may lack them."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from launcher.core.attributes import Attributes, Marks, Place, name_of
from launcher.core.digest import exact_digest
from launcher.core.owners import MAX_ITEMS, Owner, attributes_of, contents, has_state, is_named, is_the_scripts_code
from launcher.core.plain_values import SCALARS, description_of
from launcher.core.torch_internals import hooks_of
from launcher.core.variables import Variables
from launcher.errors import UserError

_HOOKS = "hooks"


class Part(NamedTuple):
    description: str
    digest: str  # the same for one that is made alike, in any process


_NOTHING = Part("nothing", "")


class Replacements:
    """A resume has one again if the script has made it above the loop, or has assigned anything there since."""

    def __init__(self, attributes: Attributes) -> None:
        self._attributes = attributes
        self._owners: list[tuple[str, Any]] = []
        self._known: dict[Place, tuple[Callable[[], Any], Part]] = {}
        self._first: dict[Place, Part] | None = None
        self._made: dict[Place, Part] = {}
        self._expected: dict[Place, Part] = {}

    def look(self, marks: Marks, owners: list[Owner]) -> None:
        self._owners = [(each.path, each.thing) for each in owners]
        followed = {id(each.thing) for each in owners if not each.is_data}  # their attributes are saved
        known, self._known = self._known, {}
        for place, value in self._values():
            if place in known and known[place][0]() is value:
                self._known[place] = known[place]
            else:
                self._known[place] = _reference_to(value), _part(value, id(value) in followed or has_state(value))
        now = {place: part for place, (_, part) in self._known.items()}
        if self._first is None:
            self._first = now | {place: _NOTHING for place, mark in marks.items() if mark.value is None}
        modules = {path for path, owner in self._owners if isinstance(owner, nn.Module)}
        now |= {place: _NOTHING for place in self._first.keys() - now.keys() - marks.keys() if place[0] in modules}
        differing = (place for place in now.keys() & self._first.keys() if now[place] != self._first[place])
        self._made = {place: now[place] for place in differing if not self._attributes.saves(place, marks.get(place))}
        for place, part in list(self._expected.items()):
            is_assigned = now.get(place, _NOTHING) != self._first.get(place) and place[1] != _HOOKS
            if is_assigned or now.get(place) == part or place not in self._first:
                del self._expected[place]

    def changed_loaders(self) -> list[Place]:
        """Since the last look. A `Watch` does not see these, since it must not hold a loader. Any thread may ask."""
        known = dict(self._known)
        return [place for place, each in self._loaders() if place in known and known[place][0]() is not each]

    def state(self) -> list[tuple[Place, tuple[str, str]]]:
        return sorted((place, (part.description, part.digest)) for place, part in (self._made | self._expected).items())

    def expect(self, state: Iterable[tuple[Place, tuple[str, str]]]) -> None:
        left_out = self._attributes.left_out
        self._expected = {place: Part(*part) for place, part in state if not is_named(*place, left_out)}

    def refuse_lacking(self, is_last: bool) -> None:
        """What was None at first may be made on its first use, which only the loop's end rules out."""
        assert self._first is not None
        for place, part in self._expected.items():
            if is_last or self._first[place] != _NOTHING:
                raise UserError(
                    f"The loop had set {name_of(place)} to {part.description}, which no checkpoint can hold, and after "
                    f"the resume it is {self._first[place].description} again. Choose it anew in each step, or if it "
                    f"does not matter, resume with checkpoint.leave_out=[{place[1]}]."
                )

    def _values(self) -> Iterator[tuple[Place, Any]]:
        yield from self._loaders()
        yield from ((place, each) for place, each in self._attributes_in_use() if _is_part(each))
        for path, owner in self._owners:
            if isinstance(owner, nn.Module):
                yield from (((path, name), each) for name, each in owner._modules.items() if each is not None)
                yield (path, _HOOKS), [each for each in hooks_of(owner) if is_the_scripts_code(each)]

    def _loaders(self) -> Iterator[tuple[Place, Any]]:
        for place, each in self._attributes_in_use():
            if isinstance(each, DataLoader):
                yield from ((place, each), ((".".join(place), "collate_fn"), getattr(each, "collate_fn", None)))

    def _attributes_in_use(self) -> Iterator[tuple[Place, Any]]:
        for path, owner in self._owners:
            for name, value in attributes_of(owner):
                if not isinstance(owner, Variables) or Variables.is_live(owner, name):
                    yield (path, name), value


def _is_part(value: Any) -> bool:
    return callable(value) or has_state(value) or isinstance(value, Dataset | Sampler)


def _reference_to(value: Any) -> Callable[[], Any]:
    """A loader's workers must end when the script drops it."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def _part(value: Any, is_known_by_its_class: bool) -> Part:
    if type(value) is list:
        return Part(description := " and ".join(map(description_of, value)) or "none", description)
    return Part(description_of(value), "" if is_known_by_its_class else exact_digest([*_outline(value)]))


def _outline(root: Any) -> Iterator[Any]:
    """Plain values from what it is made of, nearest first. Of data it takes a sample, since that may be any size."""
    waiting, seen = deque([root]), dict[int, Any]()
    while waiting and len(seen) < MAX_ITEMS:
        if isinstance(value := waiting.popleft(), SCALARS):
            yield repr(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            yield description_of(value)
            waiting += _inside(value)


def _inside(value: Any) -> Iterable[Any]:
    if type(value) is Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested):
        value = value.detach()[:: len(value) // MAX_ITEMS + 1] if value.dim() else value
        return value[(..., *[0] * (value.dim() - 1))].reshape(-1).tolist()
    if isinstance(value, np.ndarray):
        return value.flat[:: value.size // MAX_ITEMS + 1].tolist()
    if type(value) in (list, tuple, range):
        return value[:: len(value) // MAX_ITEMS + 1]
    if isinstance(value, type | ModuleType | Iterator):
        return ()
    if isinstance(value, FunctionType):
        code = value.__code__
        return code.co_code.hex(), code.co_names, code.co_consts, value.__defaults__, *contents(value).values()
    if isinstance(value, nn.Module):  # not its weights, which a resume has changed by then
        return [each for _, each in attributes_of(value) if isinstance(each, SCALARS)]
    return list(islice(contents(value).values(), MAX_ITEMS))
